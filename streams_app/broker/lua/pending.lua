-- One page of a group's pending entries, with their content.
-- ARGV: group, least idle time (ms), start, count, consumer or ''.
-- Returns {{ID, consumer, idle time, deliveries, fields}...}.
local command = {'XPENDING', key, ARGV[1], 'IDLE', ARGV[2], ARGV[3], '+', ARGV[4]}
if ARGV[5] ~= '' then command[9] = ARGV[5] end
local rows = redis.call(unpack(command))
for _, row in ipairs(rows) do row[5] = fields_of(row[1]) or {} end
return rows
