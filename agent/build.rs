//! Generates the code of NRI, CRI and the device plugin with `protox`, so that building needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let sources =
        ["nri/nri.proto", "nri/supervisor.proto", "cri/v1.proto", "deviceplugin/v1beta1.proto"];
    let files = protox::compile(sources, ["proto"])?;
    Ok(tonic_prost_build::configure().build_transport(false).btree_map(".").compile_fds(files)?)
}
