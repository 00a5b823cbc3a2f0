//! How much of a fleet runs in each subset, what that saves, and what holds the rest back.
