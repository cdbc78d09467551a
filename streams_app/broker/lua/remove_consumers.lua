-- Delete departed consumers. DELCONSUMER discards pending entries, so look and delete atomically.
-- ARGV: group, least idle time (ms), the names of live workers.
-- Returns the number deleted.
local live, removed = {}, 0
for i = 3, #ARGV do live[ARGV[i]] = true end
for _, flat in ipairs(redis.call('XINFO', 'CONSUMERS', key, ARGV[1])) do
  local consumer = to_map(flat)
  local departed = consumer.idle >= tonumber(ARGV[2]) and not live[consumer.name]
  if consumer.pending == 0 and departed and not is_note(consumer.name) then
    redis.call('XGROUP', 'DELCONSUMER', key, ARGV[1], consumer.name)
    removed = removed + 1
    if removed == 1000 then break end
  end
end
return removed
