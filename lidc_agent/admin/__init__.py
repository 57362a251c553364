"""The admin's commands, which work on the folder: init, invitations, partners, keys, backups and policy checks."""
