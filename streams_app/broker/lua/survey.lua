-- Find what is pending ahead of a consumer's entries. Entries are handed out in ID order, so an
-- earlier one is either acknowledged or in this list: the PEL is the lock table.
-- ARGV: group, consumer, its IDs in order and space-separated, then a flat entry's key fields.
-- Returns {IDs no longer its own, {{key, earliest ID}...}, horizon, the stream's first ID}.
local MOST_OTHERS = 20000
local held, ids = {}, {}
for id in string.gmatch(ARGV[3], '%S+') do
  held[id], ids[#ids + 1] = true, id
end

-- Must agree with codec.order_key.
local function order_key(fields)
  local named = to_map(fields)
  local names = named.specversion and {'subject', 'businessid', 'id'} or {unpack(ARGV, 4)}
  for _, name in ipairs(names) do
    if named[name] and named[name] ~= '' then return named[name] end
  end
end

local limit = #ids + MOST_OTHERS
local rows = redis.call('XPENDING', key, ARGV[1], '-', ids[#ids], limit)
local mine, seen, blockers, horizon = {}, {}, {}, false
for _, row in ipairs(rows) do
  local id = row[1]
  -- A deleted entry cannot be claimed, so whoever has it in hand may settle it.
  if held[id] and (row[2] == ARGV[2] or not fields_of(id)) then
    mine[id] = true
  elseif not horizon then
    local fields = fields_of(id)
    local entry_key = fields and order_key(fields)
    if not fields then
      horizon = id
    elseif entry_key and not seen[entry_key] then
      seen[entry_key], blockers[#blockers + 1] = true, {entry_key, id}
    end
  end
end

local unseen_after = #rows == limit and rows[limit][1]
local not_mine = {}
for _, id in ipairs(ids) do
  if not mine[id] then
    if unseen_after and id_less(unseen_after, id) then
      horizon = horizon or id
    else
      not_mine[#not_mine + 1] = id
    end
  end
end
local first = redis.call('XRANGE', key, '-', '+', 'COUNT', 1)[1]
return {not_mine, blockers, horizon, first and first[1] or false}
