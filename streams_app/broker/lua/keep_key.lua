-- Keep a short stream in existence: the relay's notifier, or a database's sign of life.
-- ARGV: its lifetime (ms).
-- Returns 1 if it had to be created.
if redis.call('PEXPIRE', key, ARGV[1]) == 1 then return 0 end
redis.call('XADD', key, '*', 'now', '')
redis.call('PEXPIRE', key, ARGV[1])
return 1
