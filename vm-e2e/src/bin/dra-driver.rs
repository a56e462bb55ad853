//! The kubelet's side of a DRA driver for tests: `dra-driver POOL CDI-NAME`.
//!
//! Its pool has one device, `loop`, so every claim gets that. It prints each claim that it prepares or unprepares.

use anyhow::{Context, Result};
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::Server;
use tonic::{Request, Response};

use self::dra::dra_plugin_server::{DraPlugin, DraPluginServer};
use self::dra::{Claims, Device, Outcome, Outcomes};
use self::registration::registration_server::{Registration, RegistrationServer};
use self::registration::{Empty, Info};

#[allow(clippy::all, reason = "generated")]
mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}

#[allow(clippy::all, reason = "generated")]
mod registration {
    tonic::include_proto!("pluginregistration");
}

const NAME: &str = "dra.holdover.test";
const REGISTRY: &str = "/var/lib/kubelet/plugins_registry";
const ENDPOINT: &str = "/run/dra-driver.sock";

#[derive(Clone)]
struct Driver(Device);

#[tonic::async_trait]
impl Registration for Driver {
    async fn get_info(&self, _: Request<Empty>) -> tonic::Result<Response<Info>> {
        let versions = vec!["v1.DRAPlugin".into()];
        Ok(Response::new(Info {
            r#type: "DRAPlugin".into(),
            name: NAME.into(),
            endpoint: ENDPOINT.into(),
            versions,
        }))
    }

    async fn notify_registration_status(
        &self,
        outcome: Request<registration::Outcome>,
    ) -> tonic::Result<Response<Empty>> {
        println!("registered {}", outcome.get_ref().error);
        Ok(Response::new(Empty {}))
    }
}

fn answer(verb: &str, request: Request<Claims>, devices: &[Device]) -> Response<Outcomes> {
    let claims = request.into_inner().claims.into_iter().map(|claim| {
        println!("{verb} {}", claim.name);
        (claim.uid, Outcome { devices: devices.to_vec() })
    });
    Response::new(Outcomes { claims: claims.collect() })
}

#[tonic::async_trait]
impl DraPlugin for Driver {
    async fn node_prepare_resources(
        &self,
        claims: Request<Claims>,
    ) -> tonic::Result<Response<Outcomes>> {
        Ok(answer("prepared", claims, std::slice::from_ref(&self.0)))
    }

    async fn node_unprepare_resources(
        &self,
        claims: Request<Claims>,
    ) -> tonic::Result<Response<Outcomes>> {
        Ok(answer("unprepared", claims, &[]))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let pool = args.next().context("write POOL CDI-NAME")?;
    let driver = Driver(Device { pool, name: "loop".into(), cdi_names: args.collect() });
    let listen = |path: &str| UnixListener::bind(path).map(UnixListenerStream::new);
    std::fs::create_dir_all(REGISTRY)?;
    // The kubelet sends the socket's path as the HTTP authority, which is valid only with its slashes before an `@`.
    let (claims, registration) = (listen(ENDPOINT)?, listen(&format!("{REGISTRY}/driver@{NAME}"))?);
    tokio::try_join!(
        Server::builder().serve_with_incoming(DraPluginServer::new(driver.clone()), claims),
        Server::builder().serve_with_incoming(RegistrationServer::new(driver), registration),
    )?;
    Ok(())
}
