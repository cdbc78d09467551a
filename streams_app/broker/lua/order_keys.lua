-- What `codec.order_key` needs of some entries: of a CloudEvent a few fields, and of another all.
-- ARGV: entry IDs (space-separated), the most bytes to look at, then the names of those few fields.
-- Returns each entry's fields, or nil if it is deleted. The list may stop early.
local room, found = tonumber(ARGV[2]), {}

local function needed(fields)
  local named, few = to_map(fields), {}
  if not named.specversion then return fields end
  for i = 3, #ARGV do
    if named[ARGV[i]] then few[#few + 1], few[#few + 2] = ARGV[i], named[ARGV[i]] end
  end
  return few
end

for id in string.gmatch(ARGV[1], '%S+') do
  local fields = fields_of(id)
  found[#found + 1] = fields and needed(fields) or false
  room = room - size_of(fields or {})
  if room <= 0 then break end
end
return found
