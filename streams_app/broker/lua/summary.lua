-- A group's PEL in brief, its note, and what has been removed from the stream.
-- ARGV: group, consumer, how many entries had been removed when the caller last looked.
-- Returns {entries pending, those of the consumer, first and last pending ID, the note}. Unless that
--   count still holds, they are followed by {the count, the first ID, the highest deleted ID}.
local count, first, last, consumers = unpack(redis.call('XPENDING', key, ARGV[1]))
local own = 0
for _, consumer in ipairs(consumers or {}) do
  if consumer[1] == ARGV[2] then own = tonumber(consumer[2]) end
end
local summary = {count, own, first, last, note_of(ARGV[1])}

local group, length = group_info(ARGV[1]), redis.call('XLEN', key)
local added = group['entries-read'] and group.lag and group['entries-read'] + group.lag
if added and added - length == tonumber(ARGV[3]) then return summary end
local info = stream_info()
summary[6] = {
  info['entries-added'] and info['entries-added'] - length or -1,
  info['first-entry'] and info['first-entry'][1] or '0-0',
  info['max-deleted-entry-id'] or '0-0',
}
return summary
