"""What the chaos run and the fault sweep share: tables of facts and effects, and their checker."""
