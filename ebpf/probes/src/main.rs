// SPDX-License-Identifier: MIT OR GPL-2.0-only
//! holdover's programs in the kernel.

#![no_std]
#![no_main]

mod abi;
mod ancestors;
mod cgroups;
mod devices;
mod fence;
mod field;
mod files;
mod report;
mod tasks;
mod writes;

/// The kernel lends `bpf_probe_read_kernel` only to GPL-compatible programs.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can reach this.
    loop {}
}
