"""The logic shared by the commands and `InboxClient`: reading, changing, backing up and repairing a store."""
