-- Append events under consecutive IDs, unless an entry that should be there is gone.
-- ARGV: the ID to stay above (milliseconds, sequence), the field names, the events, then each
--   anchor's entry ID and event ID. The names are a JSON array, and so are the events, with one
--   string for each name and event.
-- Returns the first new ID, or nil if an anchor is gone.
if not holds_all(5, #ARGV) then return false end
local names, values = cjson.decode(ARGV[3]), cjson.decode(ARGV[4])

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
if seq + #values / #names >= 999999 then ms, seq = ms + 1, 0 end
if ms > 9e12 then
  return redis.error_reply('ERR another producer gave ' .. key .. ' an ID that is not a time')
end

local prefix = string.format('%.0f-', ms)
local first = prefix .. seq
local command = {'XADD', key}
for before = 0, #values - 1, #names do
  local last = 3
  command[3] = prefix .. seq
  for i = 1, #names do
    local value = values[before + i]
    if value ~= '' then
      command[last + 1], command[last + 2], last = names[i], value, last + 2
    end
  end
  redis.call(unpack(command, 1, last))
  seq = seq + 1
end
return first
