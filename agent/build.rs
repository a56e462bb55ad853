//! Generates the code of NRI and the device plugin with `protox`, so that building needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["nri/nri.proto", "deviceplugin/v1beta1.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure().build_transport(false).btree_map(".").compile_fds(files)?)
}
