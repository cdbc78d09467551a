-- Append events under consecutive IDs, unless an entry that should be there is gone.
-- ARGV: the ID to stay above (milliseconds, sequence), the layout, the events, the database's
--   time (ms), then each anchor's entry ID and event ID.
--   The layout is JSON: {{{field, the value that all share or false}...},
--   how many of the last may be empty}. The events are one JSON array of their other values,
--   each event's followed by its further attributes: a JSON object, or ''.
-- Returns the first new ID, or nil if an anchor is gone.
if not holds_all(6, #ARGV) then return false end
local values, command, slots = cjson.decode(ARGV[4]), {'XADD', key, ''}, {}
local layout, optional = unpack(cjson.decode(ARGV[3]))
for i, field in ipairs(layout) do
  command[2 * i + 2], command[2 * i + 3] = field[1], field[2]
  if not field[2] then slots[#slots + 1] = 2 * i + 3 end
end

local width = #slots + 1

-- Some services refuse TIME in a script.
local time = redis.pcall('TIME')
local ms, seq = time.err and tonumber(ARGV[5]) or time[1] * 1000 + math.floor(time[2] / 1000), 0
local function stay_above(other_ms, other_seq)
  other_ms, other_seq = tonumber(other_ms), tonumber(other_seq)
  if other_ms > ms or (other_ms == ms and other_seq >= seq) then ms, seq = other_ms, other_seq + 1 end
end
stay_above(ARGV[1], ARGV[2])

-- After a rollback, nobody resends what all groups had acknowledged. One that is rewound later, or is
-- new, still needs it, and looks for it only where Redis reports a deletion.
local function hides_a_gap(newest)
  if #ARGV > 5 or fields_of(newest) then return false end
  local info = stream_info() or {}
  local head, deleted = info['first-entry'], info['max-deleted-entry-id']
  return head and deleted and id_less(head[1], newest) and id_less(deleted, newest)
end
local needs_deletion = hides_a_gap(ARGV[1] .. '-' .. ARGV[2])

local function next_id() return string.format('%.0f-%d', ms, seq) end

local function add(before)
  command[3] = next_id()
  local required = #slots - optional
  for i = 1, required do command[slots[i]] = values[before + i] end
  local last = slots[required]
  for i = required + 1, #slots do
    if values[before + i] ~= '' then
      command[last + 1], command[last + 2] = layout[#layout - #slots + i][1], values[before + i]
      last = last + 2
    end
  end
  if values[before + width] ~= '' then
    for name, value in pairs(cjson.decode(values[before + width])) do
      command[last + 1], command[last + 2] = name, value
      last = last + 2
    end
  end
  return redis.pcall(unpack(command, 1, last))
end

local function add_first()
  -- The outbox packs an ID into 64 bits, with six digits for the sequence.
  if seq + #values / width >= 999999 then ms, seq = ms + 1, 0 end
  if ms > 9e12 then return {err = 'ERR another producer gave ' .. key .. ' an ID that is not a time'} end
  if needs_deletion then
    local added = redis.pcall('XADD', key, next_id(), 'gap', '')
    if type(added) == 'table' then return added end
    redis.call('XDEL', key, added)
    seq = seq + 1
  end
  return add(0)
end

local first = add_first()
if type(first) == 'table' and string.find(first.err, 'ID') then
  -- Another producer is ahead of us. Only now is it worth asking how far.
  stay_above(string.match(stream_info()['last-generated-id'], '(%d+)-(%d+)'))
  first = add_first()
end
if type(first) == 'table' then return first end
for before = width, #values - 1, width do
  seq = seq + 1
  local added = add(before)
  if type(added) == 'table' then return added end
end
return first
