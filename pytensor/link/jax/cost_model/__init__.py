"""Every performance threshold, and the work estimates that are compared with them."""
