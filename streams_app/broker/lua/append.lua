-- Append events under consecutive IDs, unless an entry that should be there is gone.
-- ARGV: the ID to stay above (milliseconds, sequence), source, the events, then each anchor's entry
--   ID and event ID. The events are one JSON array, with eight strings for each: id, type, subject,
--   time, businessid, data, previous, traceparent.
-- Returns the first new ID, or nil if an anchor is gone.
if not holds_all(5, #ARGV) then return false end
local source, values = ARGV[3], cjson.decode(ARGV[4])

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
if seq + #values / 8 >= 999999 then ms, seq = ms + 1, 0 end
if ms > 9e12 then
  return redis.error_reply('ERR another producer gave ' .. key .. ' an ID that is not a time')
end

local prefix = string.format('%.0f-', ms)
local first = prefix .. seq
for i = 1, #values, 8 do
  local command = {
    'XADD', key, prefix .. seq, 'specversion', '1.0', 'id', values[i], 'source', source,
    'type', values[i + 1], 'subject', values[i + 2], 'time', values[i + 3],
    'businessid', values[i + 4], 'data', values[i + 5],
  }
  if values[i + 6] ~= '' then command[20], command[21] = 'previous', values[i + 6] end
  if values[i + 7] ~= '' then
    table.insert(command, 'traceparent')
    table.insert(command, values[i + 7])
  end
  redis.call(unpack(command))
  seq = seq + 1
end
return first
