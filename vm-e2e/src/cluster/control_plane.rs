//! etcd, the API server, the scheduler and the controller manager, on the namespace's loopback.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use holdover_tests::until_true;

use super::node::GATEWAY;

/// In the cluster's directory: each request of the agents'.
pub const AUDIT_LOG: &str = "logs/audit";
const AUDIT_POLICY: &str = r#"{"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [{"level": "Metadata",
    "users": ["system:serviceaccount:holdover:holdover"], "omitStages": ["ResponseStarted", "ResponseComplete"]}]}"#;
const FEATURES: &str = "--feature-gates=DRADeviceTaints=true";

/// Its processes are killed when it is dropped.
pub struct ControlPlane {
    token: String,
    children: Vec<Child>,
}

impl ControlPlane {
    pub fn start(dir: &Path) -> Result<Self> {
        let token = fs::read_to_string("/proc/sys/kernel/random/uuid")?.trim().to_owned();
        fs::write(dir.join("tokens"), format!("{token},admin,admin,system:masters\n"))?;
        let mut this = Self { token, children: Vec::new() };
        fs::write(dir.join("kubeconfig"), this.kubeconfig("127.0.0.1"))?;
        fs::create_dir(dir.join("logs"))?;
        fs::write(dir.join("audit-policy"), AUDIT_POLICY)?;
        holdover_tests::run(
            Command::new("openssl").args(["genrsa", "-out", "key"]).current_dir(dir),
        );

        this.spawn(dir, "etcd", "--data-dir=etcd --unsafe-no-fsync")?;
        // The first service address is the gateway's, so pods reach the API server with no kube-proxy.
        let flags = format!(
            "--etcd-servers=http://127.0.0.1:2379 --cert-dir=certs --bind-address=127.0.0.1 --secure-port=443 \
            --advertise-address={GATEWAY} --service-cluster-ip-range=10.0.2.0/24 --endpoint-reconciler-type=none \
            --kubelet-preferred-address-types=InternalIP {FEATURES} --runtime-config=resource.k8s.io/v1alpha3=true \
            --audit-policy-file=audit-policy --audit-log-path={AUDIT_LOG} \
            --token-auth-file=tokens --authorization-mode=RBAC --allow-privileged --service-account-key-file=key \
            --service-account-signing-key-file=key --service-account-issuer=https://kubernetes.default.svc"
        );
        this.spawn(dir, "kube-apiserver", &flags)?;
        until_true("the API server is ready", || {
            let asked = Command::new("kubectl").args(["get", "--raw", "/readyz"]).output();
            asked.is_ok_and(|output| output.status.success())
        });
        let client =
            format!("--kubeconfig=kubeconfig --leader-elect=false --secure-port=0 {FEATURES}");
        this.spawn(dir, "kube-scheduler", &client)?;
        // A test that cuts the node off must not have its pods evicted for that.
        let flags = format!(
            "{client} --service-account-private-key-file=key --root-ca-file=certs/apiserver.crt \
            --node-monitor-grace-period=1h --flex-volume-plugin-dir=flex"
        );
        this.spawn(dir, "kube-controller-manager", &flags)?;
        Ok(this)
    }

    fn spawn(&mut self, dir: &Path, program: &str, flags: &str) -> Result<()> {
        let log = File::create(dir.join("logs").join(program))?;
        let mut command = Command::new(program);
        command.args(flags.split_whitespace()).current_dir(dir);
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        crate::machine::end_with_us(&mut command);
        self.children.push(command.spawn().with_context(|| format!("starting {program}"))?);
        Ok(())
    }

    /// The administrator's, for a client that reaches the API server at `address`.
    pub fn kubeconfig(&self, address: &str) -> String {
        let config = serde_json::json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": format!("https://{address}"), "insecure-skip-tls-verify": true}}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        });
        config.to_string()
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        self.children.iter_mut().for_each(|child| drop((child.kill(), child.wait())));
    }
}
