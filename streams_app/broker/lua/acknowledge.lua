-- XACK, and note the checkpoint that it relies on. Both happen only in the note's own term.
-- ARGV: group, the new note, entry IDs.
-- Returns {the note in force, the last delivered ID, the oldest pending ID, how many were still
--   pending}, or nil in another term.
local note = note_of(ARGV[1])
local term, number = string.match(note or '', '^(.*) (%d+)%)$')
local new_term, new_number = string.match(ARGV[2], '^(.*) (%d+)%)$')
if term ~= new_term then return false end
local count = 0
for first = 3, #ARGV, 1000 do
  count = count + redis.call('XACK', key, ARGV[1], unpack(ARGV, first, math.min(first + 999, #ARGV)))
end
if tonumber(new_number) > tonumber(number) then
  replace_note(ARGV[1], note, ARGV[2])
  note = ARGV[2]
end
local oldest = redis.call('XPENDING', key, ARGV[1], '-', '+', 1)[1]
return {note, group_info(ARGV[1])['last-delivered-id'], oldest and oldest[1] or false, count}
