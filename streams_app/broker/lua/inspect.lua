-- Check the anchors and read every group's position in the same instant: a position alone proves
-- nothing, because a group jumps over lost entries.
-- ARGV: each anchor's entry ID and event ID.
-- Returns {intact, length, first ID, last ID, groups}, where each group is
--   {name, last delivered, pending, oldest pending, lag, note}.
local info = stream_info()
if not info then return {#ARGV == 0 and 1 or 0, 0, false, '0-0', {}} end
local groups = {}
for i, group in ipairs(group_states()) do
  groups[i] = {
    group.name, group['last-delivered-id'], group.pending, group.oldest or false, group.lag or false,
    note_of(group.name),
  }
end
local first = info['first-entry'] and info['first-entry'][1] or false
return {holds_all(1, #ARGV) and 1 or 0, info.length, first, info['last-generated-id'], groups}
