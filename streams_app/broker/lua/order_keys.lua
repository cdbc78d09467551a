-- The ordering keys of some entries, without their payloads. Must agree with codec.order_key.
-- ARGV: entry IDs (space-separated), the most bytes to look at, the longest key, then as JSON the
--   key's fields in our own entries and in flat ones.
-- Returns each entry's key, '' for none or nil if it is deleted. The list may stop early.
local room, keys = tonumber(ARGV[2]), {}
local native, flat = cjson.decode(ARGV[4]), cjson.decode(ARGV[5])

local function order_key(fields)
  local named = to_map(fields)
  for _, name in ipairs(named.specversion and native or flat) do
    if named[name] and named[name] ~= '' then return string.sub(named[name], 1, ARGV[3]) end
  end
  return ''
end

for id in string.gmatch(ARGV[1], '%S+') do
  local fields = fields_of(id)
  keys[#keys + 1] = fields and order_key(fields) or false
  room = room - size_of(fields or {})
  if room <= 0 then break end
end
return keys
