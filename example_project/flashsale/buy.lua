-- Sell one unit to a buyer who has none, and append the purchase, all in one step.
-- KEYS: the item's stock, the item's buyers, the stream.
-- ARGV: item, buyer.
if redis.call('SISMEMBER', KEYS[2], ARGV[2]) == 1 then return 'already bought' end
if tonumber(redis.call('GET', KEYS[1]) or 0) < 1 then return 'sold out' end
-- A script is not rolled back, so the write that a full Redis refuses comes first.
redis.call('XADD', KEYS[3], '*', 'purchase', ARGV[1] .. ':' .. ARGV[2], 'item', ARGV[1], 'buyer', ARGV[2])
redis.call('DECR', KEYS[1])
redis.call('SADD', KEYS[2], ARGV[2])
return 'bought'
