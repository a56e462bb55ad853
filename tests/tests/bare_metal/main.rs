//! The bare-metal product, tested through its command line on the kernel that runs the tests.

mod bad_input;
mod conditions;
mod devices;
mod enforcement;
mod evidence;
mod handover;
mod launcher;
mod limits;
mod looking;
mod queue;
mod reset;
mod restart;
