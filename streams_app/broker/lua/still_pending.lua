-- ARGV: group, entry IDs.
-- Returns those of them that are in the group's PEL.
local pending = {}
for i = 2, #ARGV do
  if redis.call('XPENDING', key, ARGV[1], ARGV[i], ARGV[i], 1)[1] then pending[#pending + 1] = ARGV[i] end
end
return pending
