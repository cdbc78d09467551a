"""The database: raw SQL, what differs between dialects, and the records that processes share."""
