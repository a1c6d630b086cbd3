"""Pass 4: assigns chunks to locales, and makes the tasks and the transfers between them. Start with `tasks`."""
