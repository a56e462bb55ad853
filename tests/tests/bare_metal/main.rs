//! The bare-metal product, tested through its command line on the kernel that runs the tests.

mod bad_input;
mod boundaries;
mod churn;
mod conditions;
mod devices;
mod enforcement;
mod evidence;
mod handover;
mod launcher;
mod limits;
mod looking;
mod overload;
mod queue;
mod reset;
mod restart;
mod state;
