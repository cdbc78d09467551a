-- Count one page of a range, without sending it over the network.
-- ARGV: start, end.
-- Returns {count, the last ID counted or nil if the range is finished}.
local count, bytes, start = 0, 0, ARGV[1]
while true do
  local entries = redis.call('XRANGE', key, start, ARGV[2], 'COUNT', 50)
  count = count + #entries
  if #entries < 50 then return {count, false} end
  for _, part in ipairs(entries[50][2]) do bytes = bytes + 50 * #part end
  if count >= 2000 or bytes > 8e6 then return {count, entries[50][1]} end
  start = '(' .. entries[50][1]
end
