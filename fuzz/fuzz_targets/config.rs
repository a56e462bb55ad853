#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| holdover::fuzz::config(bytes));
