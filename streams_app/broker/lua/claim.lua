-- Take over idle entries, oldest first. XAUTOCLAIM would drop deleted ones from the PEL.
-- ARGV: group, consumer, least idle time (ms), last ID, count, bytes.
-- Returns {{ID, fields, deliveries}...}. A deleted entry has no fields, and is not claimed.
local taken, room = {}, tonumber(ARGV[6])
for i, row in ipairs(redis.call('XPENDING', key, ARGV[1], 'IDLE', ARGV[3], '-', ARGV[4], ARGV[5])) do
  local fields = fields_of(row[1])
  if fields then
    redis.call('XCLAIM', key, ARGV[1], ARGV[2], 0, row[1], 'RETRYCOUNT', row[4] + 1, 'JUSTID')
    room = room - size_of(fields)
  end
  taken[i] = {row[1], fields or {}, row[4] + 1}
  if room <= 0 then break end
end
return taken
