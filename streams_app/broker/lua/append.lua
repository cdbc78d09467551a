-- Append events under consecutive IDs, unless an entry that should be there is gone.
-- ARGV: the ID to stay above (milliseconds, sequence), source, number of anchors, each anchor's
--   entry ID and event ID, then per event: id, type, subject, time, businessid, data, previous,
--   traceparent.
-- Returns the first new ID, or nil if an anchor is gone.
local source, first_event = ARGV[3], 5 + 2 * tonumber(ARGV[4])
if not holds_all(5, first_event - 1) then return false end

local time = redis.call('TIME')
local ms, seq = time[1] * 1000 + math.floor(time[2] / 1000), 0
local function stay_above(other_ms, other_seq)
  other_ms, other_seq = tonumber(other_ms), tonumber(other_seq)
  if other_ms > ms or (other_ms == ms and other_seq >= seq) then ms, seq = other_ms, other_seq + 1 end
end
stay_above(ARGV[1], ARGV[2])
local info = stream_info()
if info then stay_above(string.match(info['last-generated-id'], '(%d+)-(%d+)')) end
-- The outbox packs an ID into 64 bits, with six digits for the sequence.
if seq + (#ARGV - first_event + 1) / 8 >= 999999 then ms, seq = ms + 1, 0 end
if ms > 9e12 then
  return redis.error_reply('ERR another producer gave ' .. key .. ' an ID that is not a time')
end

local prefix = string.format('%.0f-', ms)
local first = prefix .. seq
for i = first_event, #ARGV, 8 do
  local command = {
    'XADD', key, prefix .. seq, 'specversion', '1.0', 'id', ARGV[i], 'source', source,
    'type', ARGV[i + 1], 'subject', ARGV[i + 2], 'time', ARGV[i + 3],
    'businessid', ARGV[i + 4], 'data', ARGV[i + 5],
  }
  if ARGV[i + 6] ~= '' then command[20], command[21] = 'previous', ARGV[i + 6] end
  if ARGV[i + 7] ~= '' then
    table.insert(command, 'traceparent')
    table.insert(command, ARGV[i + 7])
  end
  redis.call(unpack(command))
  seq = seq + 1
end
return first
