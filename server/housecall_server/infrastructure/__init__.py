"""The database, the cache, transactions and notifiers, on which every feature builds."""
