-- Reset the idle time of those of these entries that the consumer still owns and has had a while.
-- ARGV: group, consumer, least idle time (ms), entry IDs (space-separated).
local held = {}
for id in string.gmatch(ARGV[4], '%S+') do held[id] = true end
for _, row in ipairs(redis.call('XPENDING', key, ARGV[1], 'IDLE', ARGV[3], '-', '+', 100000, ARGV[2])) do
  -- XCLAIM would silently drop a deleted entry.
  if held[row[1]] and fields_of(row[1]) then
    redis.call('XCLAIM', key, ARGV[1], ARGV[2], 0, row[1], 'JUSTID')
  end
end
return 0
