-- Take over idle entries, oldest first. XAUTOCLAIM would drop deleted ones from the PEL.
-- ARGV: group, consumer, least idle time (ms), count.
-- Returns {{ID, fields, deliveries}...}. A deleted entry has no fields, and is not claimed.
local taken = {}
for i, row in ipairs(redis.call('XPENDING', key, ARGV[1], 'IDLE', ARGV[3], '-', '+', ARGV[4])) do
  local fields = fields_of(row[1])
  if fields then
    redis.call('XCLAIM', key, ARGV[1], ARGV[2], 0, row[1], 'RETRYCOUNT', row[4] + 1, 'JUSTID')
  end
  taken[i] = {row[1], fields or {}, row[4] + 1}
end
return taken
