//! The bare-metal product, tested through its command line on the kernel that runs the tests.

mod abandon;
mod acquire;
mod bad_input;
mod boundaries;
mod churn;
mod conditions;
mod devices;
mod enforcement;
mod evidence;
mod handover;
mod history;
mod json;
mod launcher;
mod limits;
mod overload;
mod queries;
mod queue;
mod reset;
mod restart;
mod screens;
mod services;
mod state;
mod upkeep;
mod volumes;
mod waiting;
mod writers;
