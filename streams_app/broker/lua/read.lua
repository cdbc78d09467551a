-- Read new entries from each key in turn, up to a count and a size. XREADGROUP alone has no size.
-- ARGV: group, consumer, count, bytes.
-- Returns {entries still wanted, bytes left, {{the key's place in KEYS, {{ID, fields}...}}...}}.
local STEP = 10
local wanted, room, pages = tonumber(ARGV[3]), tonumber(ARGV[4]), {}
for place, name in ipairs(KEYS) do
  repeat
    local count = math.min(wanted, STEP)
    local reply = redis.call('XREADGROUP', 'GROUP', ARGV[1], ARGV[2], 'COUNT', count, 'STREAMS', name, '>')
    if not reply then break end
    local entries = reply[1][2]
    pages[#pages + 1] = {place, entries}
    for i = 1, #entries do room = room - size_of(entries[i][2]) end
    wanted = wanted - #entries
    if wanted == 0 or room <= 0 then return {wanted, room, pages} end
  until #entries < count
end
return {wanted, room, pages}
