"""What images there are, and their splits and labels. Start at `locate`."""
