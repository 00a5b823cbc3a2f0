//! Beside Helm, and beside stand-ins for the tools that cannot be had as packages.

mod cluster_autoscaler;
mod descheduler;
mod first_pods;
mod helm;
