//! CPUs and devices that are out of service.

use resource_manager::*;

use crate::world::*;

impl World {
    fn cordon(&mut self, cpus: &[u16], devices: &[u32]) {
        let cpus = cpus.iter().map(|cpu| (*cpu, "hot".into())).collect();
        let devices = devices.iter().map(|minor| (device(*minor).path, "broken".into())).collect();
        self.apply(Input::Cordon(Cordons { cpus, devices }));
    }
}

#[test]
fn a_cordoned_device_keeps_its_job_and_goes_to_no_other() {
    let mut world = World::new(node("2-7"));
    let running = world.run(with_gpus("running", 1));
    world.cordon(&[], &[0]);
    let named = world.run(Request {
        devices: vec![DeviceRequest::Exact(device(0))],
        ..request("named", count(1))
    });
    let (large, small) = (world.run(with_gpus("large", 3)), world.run(with_gpus("small", 2)));
    assert!(
        world.is_running(running) && world.is_running(small),
        "those that cannot fit hold up nobody"
    );
    world.exit(running);
    world.exit(small);
    let cordoned = Obstacle::Cordoned(Resource::Device(device(0).path), "broken".into());
    for id in [named, large] {
        assert!(!world.is_running(id));
        assert_eq!(world.ledger.obstacles(id), std::slice::from_ref(&cordoned));
    }
    world.apply(Input::Rescan);
    assert!(!world.scan.as_ref().unwrap().states.contains_key(&device(0)), "it would be reset");

    world.cordon(&[], &[]);
    assert!(world.is_running(named));
}

#[test]
fn a_cordoned_cpu_is_neither_granted_nor_shared() {
    let mut world = World::new(node("2-4"));
    let shared = world.run(request("shared", CpuRequest::Shared));
    world.cordon(&[2], &[]);
    assert_eq!(world.alive[&shared].cpus.to_string(), "0-1,3-7");
    let [named, large, small] = [("named", exact("2")), ("large", count(3)), ("small", count(2))]
        .map(|(name, cpus)| world.run(request(name, cpus)));
    assert_eq!(world.alive[&small].cpus.to_string(), "3-4");
    for id in [named, large] {
        assert_eq!(
            world.ledger.obstacles(id),
            [Obstacle::Cordoned(Resource::Cpus("2".parse().unwrap()), "hot".into())]
        );
    }
    world.cordon(&[], &[]);
    assert!(world.is_running(named));
}
