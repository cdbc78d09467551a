-- A group's PEL in brief, its note, and what has been removed from the stream.
-- ARGV: group, two consumers, how many entries had been removed when the caller last looked.
-- Returns {entries pending, those of each consumer, the note}. Unless that count still holds,
--   they are followed by {the count, the first ID, the highest deleted ID}.
local count, _, _, consumers = unpack(redis.call('XPENDING', key, ARGV[1]))
local held = {}
for _, consumer in ipairs(consumers or {}) do held[consumer[1]] = tonumber(consumer[2]) end
local summary = {count, held[ARGV[2]] or 0, held[ARGV[3]] or 0, note_of(ARGV[1])}

local group, length = group_info(ARGV[1]), redis.call('XLEN', key)
local added = group['entries-read'] and group.lag and group['entries-read'] + group.lag
if added and added - length == tonumber(ARGV[4]) then return summary end
local info = stream_info()
summary[5] = {
  info['entries-added'] and info['entries-added'] - length or -1,
  info['first-entry'] and info['first-entry'][1] or '0-0',
  info['max-deleted-entry-id'] or '0-0',
}
return summary
