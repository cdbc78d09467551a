-- Release entries, looking idle since 1970 so that the next claim takes them.
-- ARGV: group, consumer, the consumer for released entries, 1 if they may have started, entry IDs.
-- Returns the number released.

-- XCLAIM would steal an entry back from a new owner, and silently drop a deleted one.
local function owned(group, consumer, id)
  local row = redis.call('XPENDING', key, group, id, id, 1)[1]
  if row and row[2] == consumer and fields_of(id) then return row end
end

local released = 0
for i = 5, #ARGV do
  local row = owned(ARGV[1], ARGV[2], ARGV[i])
  if row then
    local deliveries = ARGV[4] == '1' and row[4] or math.max(row[4] - 1, 0)
    redis.call('XCLAIM', key, ARGV[1], ARGV[3], 0, ARGV[i], 'TIME', 1, 'RETRYCOUNT', deliveries, 'JUSTID')
    released = released + 1
  end
end
return released
