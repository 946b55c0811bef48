"""Parts that steer a frozen backbone."""
