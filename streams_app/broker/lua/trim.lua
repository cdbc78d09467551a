-- Trim what no group needs.
-- ARGV: the first ID that must stay, how many entries to keep (-1: none, and trim exactly),
--   then the names of the known groups.
-- Returns the number trimmed.
if redis.call('EXISTS', key) == 0 then return 0 end
local floor, keep, present = ARGV[1], tonumber(ARGV[2]), {}
for _, group in ipairs(group_states()) do
  present[group.name] = true
  local needed = group.oldest
  if not needed then
    local unread = redis.call('XRANGE', key, '(' .. group['last-delivered-id'], '+', 'COUNT', 1)[1]
    needed = unread and unread[1]
  end
  if needed and id_less(needed, floor) then floor = needed end
end
for i = 3, #ARGV do
  if not present[ARGV[i]] then return 0 end
end
if keep < 0 then return redis.call('XTRIM', key, 'MINID', floor) end
local excess = math.min(redis.call('XLEN', key) - keep, 10000)
if excess <= 0 then return 0 end
return redis.call('XTRIM', key, 'MINID', '~', floor, 'LIMIT', excess)
