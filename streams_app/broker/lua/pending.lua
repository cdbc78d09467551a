-- One page of a group's pending entries, with their content.
-- ARGV: group, least idle time (ms), start, count, consumer or '', bytes or 0.
-- Returns {{ID, consumer, idle time, deliveries, fields}...}.
local command = {'XPENDING', key, ARGV[1], 'IDLE', ARGV[2], ARGV[3], '+', ARGV[4]}
if ARGV[5] ~= '' then command[9] = ARGV[5] end
local page, bytes, most = {}, 0, tonumber(ARGV[6])
for i, row in ipairs(redis.call(unpack(command))) do
  row[5] = fields_of(row[1]) or {}
  page[i], bytes = row, bytes + size_of(row[5])
  if most > 0 and bytes >= most then break end
end
return page
