-- Give a group a new note, unless it has changed since the caller looked.
-- ARGV: group, what the caller saw ('missing', 'no note' or the note), the new note, and the ID at
--   which to create the group afresh, or '' to leave it where it is.
-- Returns 1 if it was done.
local exists = redis.call('EXISTS', key) == 1 and group_info(ARGV[1])
local note = exists and note_of(ARGV[1])
if (note or exists and 'no note' or 'missing') ~= ARGV[2] then return 0 end
-- This changes nothing, but a full Redis goes on with a script that has begun to write.
redis.call('XACK', key, ARGV[1], '0-0')
if ARGV[4] ~= '' then
  if exists then redis.call('XGROUP', 'DESTROY', key, ARGV[1]) end
  redis.call('XGROUP', 'CREATE', key, ARGV[1], ARGV[4], 'MKSTREAM')
end
replace_note(ARGV[1], note, ARGV[3])
return 1
