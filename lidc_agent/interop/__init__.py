"""The agent on an NDN network: plain listeners, local programs' prefixes, a site's NFD, and guests."""
