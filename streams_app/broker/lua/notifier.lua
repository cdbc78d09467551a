-- Keep the relay's notifier in existence.
-- ARGV: its lifetime (ms).
-- Returns 1 if it had to be created.
if redis.call('PEXPIRE', key, ARGV[1]) == 1 then return 0 end
redis.call('XADD', key, '*', 'now', '')
redis.call('PEXPIRE', key, ARGV[1])
return 1
