// SPDX-License-Identifier: MIT OR GPL-2.0-only
//! Reads the kernel's structs, at offsets that the loader takes from the running kernel's BTF.

use aya_ebpf::Global;
use aya_ebpf::helpers::bpf_probe_read_kernel;

#[inline(always)]
pub fn field<T>(object: u64, offset: &Global<u64>) -> Option<T> {
    // SAFETY: the helper checks the address and fails instead of faulting. Each `T` is an integer.
    unsafe { bpf_probe_read_kernel(object.wrapping_add(offset.load()) as *const T) }.ok()
}

/// [`field`] as one instruction, where a helper takes dozens. The verifier must know the struct's type: the pointer is
/// a program's argument, or was read from one in this way.
#[inline(always)]
pub fn typed_field<T>(object: u64, offset: &Global<u64>) -> T {
    // SAFETY: the verifier checks the offset against the kernel's BTF, and a load that faults gives 0.
    unsafe { (object.wrapping_add(offset.load()) as *const T).read_volatile() }
}
