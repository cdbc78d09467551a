-- Reset the idle time of the entries that a consumer still owns.
-- ARGV: group, consumer, entry IDs.
for i = 3, #ARGV do
  if owned(ARGV[1], ARGV[2], ARGV[i]) then
    redis.call('XCLAIM', key, ARGV[1], ARGV[2], 0, ARGV[i], 'JUSTID')
  end
end
return 0
