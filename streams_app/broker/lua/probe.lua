-- ARGV: each entry's ID and event ID.
-- Returns 1 or 0 for each: whether it is still there.
local found = {}
for i = 1, #ARGV, 2 do found[#found + 1] = holds(ARGV[i], ARGV[i + 1]) and 1 or 0 end
return found
