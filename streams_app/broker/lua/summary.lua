-- A group's PEL in brief, and where the stream begins.
-- ARGV: group, consumer.
-- Returns {entries pending, those of the consumer, first and last pending ID, the stream's first ID}.
local count, first, last, consumers = unpack(redis.call('XPENDING', key, ARGV[1]))
local own = 0
for _, consumer in ipairs(consumers or {}) do
  if consumer[1] == ARGV[2] then own = tonumber(consumer[2]) end
end
local head = redis.call('XRANGE', key, '-', '+', 'COUNT', 1)[1]
return {count, own, first, last, head and head[1] or false}
