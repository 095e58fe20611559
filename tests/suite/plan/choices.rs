//! What the planner chooses for models of realistic shapes, and the figures that it gives.

use piebald::{
    DType, DeviceId, Error, Graph, Role, SplitMode, TensorSpec, UnaryOp,
    plan::{TypeReason, roofline_tps},
};

use super::*;
use crate::support::header::LARGE;

/// An eighth of the large model's layers: 1.9 GB of them in `q5_k`. It keeps these tests quick.
const MEDIUM: Header = Header { layers: 8, vocabulary: 32_000, ..LARGE };

/// Feed-forward blocks with about this many values in all.
fn blocks_of(values: f64) -> Workload {
    const WIDTH: usize = 2048;
    let neurons = (values / (8 * WIDTH) as f64 / 256.0).round() as usize * 256;
    let mut graph = Graph::new();
    let mut x = graph.input("x", DType::F32, [WIDTH]).unwrap();
    for layer in 0..4 {
        for (name, shape) in [("up", [WIDTH, neurons]), ("down", [neurons, WIDTH])] {
            let spec = TensorSpec::new(format!("{name}{layer}"), DType::Q5_K, shape);
            let matrix = graph.tensor(spec.with_role(Role::Matrix).with_layer(layer)).unwrap();
            let product = graph.mul_mat(matrix, x).unwrap();
            x = graph.unary(UnaryOp::Relu, product).unwrap();
        }
    }
    graph.output(x).unwrap();
    Workload::new("blocks", graph)
}

#[test]
fn attention_costs_only_the_keys_that_it_sees() {
    let speed = |rows: usize, window: Option<usize>| {
        let mut graph = Graph::new();
        let x = graph.input("x", DType::F32, [1024]).unwrap();
        let [w, cache] =
            [("w", Role::Matrix, 1024), ("cache", Role::State, rows)].map(|(name, role, rows)| {
                graph.tensor(TensorSpec::new(name, DType::F16, [1024, rows]).with_role(role)).unwrap()
            });
        let q = graph.mul_mat(w, x).unwrap();
        let mut attention =
            piebald::AttentionOptions::ranged(graph.input("ranges", DType::I32, [2]).unwrap());
        attention.window = window;
        let mixed = graph.attention(q, cache, cache, attention).unwrap();
        graph.output(mixed).unwrap();
        let workload = Workload::new("layer", graph);
        planned(&workload, &reference_rig(), |options| options.mode = Some(SplitMode::None))
            .prediction
            .decode_tps
    };
    // A plan takes the context to be half full.
    assert_eq!(speed(65536, Some(4096)), speed(8192, None));
    assert!(speed(65536, None) < 0.5 * speed(8192, None));
}

#[test]
fn the_roofline_reproduces_the_published_case() {
    let rounded = |speed: f64| format!("{speed:.1}");
    let of = |bytes: [f64; 2]| rounded(roofline_tps(SplitMode::Row, bytes.into_iter().zip([427.0, 345.0])));
    assert_eq!(of([19.76e9 * 38.0 / 65.0, 16.45e9 * 27.0 / 65.0]), "37.0");
    assert_eq!(of([10.31e9, 8.16e9]), "41.4");

    let (q5, q4) = (5.5 / 8.0, 4.5 / 8.0);
    let cases =
        [([38.0, 27.0], 19.76e9 / q5, 37.0), ([10.31 / q5, 8.16 / q4], 10.31e9 / q5 + 8.16e9 / q4, 41.4)];
    for (shares, values, expected) in cases {
        let plan = planned(&blocks_of(values), &reference_rig(), |options| {
            (options.mode, options.shares) = (Some(SplitMode::Tensor), shares.into());
            options.slice_types = vec![Some(DType::Q5_K), Some(DType::Q4_K)];
        });
        assert!((plan.prediction.roofline_tps - expected).abs() < 0.06, "{plan}");
        assert!(plan.prediction.decode_tps < plan.prediction.roofline_tps, "{plan}");
    }
}

#[test]
fn graphs_that_share_a_scratch_fit_where_two_scratches_would_not() {
    let mut model = blocks_of(1e7);
    model.prefill = Some((model.decode.clone(), 1));
    let apart = planned(&model, &rig(&[card(64, 400.0)]), |_| ()).devices.remove(0);
    assert_eq!(apart.scratch_bytes, 4 * MIB);

    let tight = rig(&[card(apart.total_bytes / MIB - CONTEXT_MIB - 2, 400.0)]);
    let exact = |options: &mut PlanOptions| (options.reserve, options.allowed_types) = (vec![0], Vec::new());
    assert!(planned(&model, &tight, exact).models[0].options.host_layers > 0);
    model.shares_scratch = true;
    let shared = planned(&model, &tight, exact);
    assert_eq!((shared.models[0].options.host_layers, shared.devices[0].scratch_bytes), (0, 2 * MIB));
}

#[test]
fn a_large_model_that_fits_keeps_its_types_and_is_balanced_by_bandwidth() {
    let plan = planned(&workload(LARGE, 4096), &reference_rig(), |options| options.alternatives = true);
    assert_eq!((plan.mode, plan.models[0].reason), (SplitMode::Tensor, TypeReason::Declared), "{plan}");
    assert_eq!(plan.models[0].types(), [DType::Q5_K]);
    assert!((plan.devices[0].share - 427.0 / (427.0 + 345.0)).abs() < 0.03, "{plan}");
    assert!((4 * 64 - 4..=4 * 64 + 4).contains(&plan.prediction.exchanges), "{plan}");
    let modes: Vec<_> = plan.alternatives.iter().map(|other| other.mode).collect();
    assert_eq!(modes, [SplitMode::None, SplitMode::Layer, SplitMode::Row]);
    assert!(plan.alternatives.iter().all(|other| other.prediction.decode_tps < plan.prediction.decode_tps));
}

#[test]
fn the_27b_qwen35_fits_the_reference_rig_with_32768_tokens() {
    let plan =
        planned(&workload(Header { architecture: "qwen35", ..LARGE }, 32_768), &reference_rig(), |_| ());
    let model = &plan.models[0];
    assert_eq!(
        (plan.mode, model.reason, model.options.host_layers),
        (SplitMode::Tensor, TypeReason::Declared, 0),
        "{plan}"
    );
    let caches = 16 * 2 * 32_768 * 4 * 256 * size_of::<u16>();
    let recurrent = 48 * (48 * 128 * 128 + 3 * 80 * 128) * size_of::<f32>();
    assert_eq!(
        plan.devices.iter().map(|device| device.state_bytes).sum::<u64>(),
        (caches + recurrent) as u64
    );
    assert!(plan.prediction.exchanges <= 4 * 64 + 4, "{plan}");
    assert_eq!(plan.prediction.launches, 2, "{plan}");
    assert!(plan.prediction.kernels <= 2 * (48 * 7 + 16 * 8 + 8), "{plan}");
}

#[test]
fn one_card_is_used_when_that_is_faster() {
    let small = Header {
        width: 576,
        feed_forward: 1536,
        heads: 9,
        kv_heads: 3,
        head_size: 64,
        dtype: DType::Q8_0,
        ..MEDIUM
    };
    let plan = planned(&workload(small, 1024), &rig(&[card(4000, 345.0), card(4000, 427.0)]), |_| ());
    assert_eq!((plan.mode, plan.devices[0].weight_bytes), (SplitMode::None, 0), "{plan}");
    assert_eq!((plan.prediction.launches, plan.prediction.exchanges), (1, 0));
}

#[test]
fn quality_falls_step_by_step_with_memory_and_the_cpu_comes_last() {
    let model = workload(Header { dtype: DType::Q8_0, ..MEDIUM }, 1024);
    let (mut error, mut has_mixed) = (0.0, false);
    for (step, free_mib) in [2200, 1750, 1550, 1350, 1150, 1000].into_iter().enumerate() {
        let plan = planned(&model, &rig(&[card(free_mib, 427.0), card(free_mib * 3 / 4, 345.0)]), |_| ());
        assert!(plan.weight_error >= error && plan.models[0].options.host_layers == 0, "{plan}");
        assert_eq!(
            plan.models[0].reason,
            if step == 0 { TypeReason::Declared } else { TypeReason::Fitted },
            "{plan}"
        );
        assert_eq!(plan.warnings.iter().any(|warning| warning.contains("costs quality")), step > 0);
        has_mixed |= plan.devices[0].types != plan.devices[1].types;
        error = plan.weight_error;
    }
    assert!(has_mixed, "mixing should fill the gaps between types");

    let cramped = rig(&[card(700, 427.0), card(600, 345.0)]);
    let plan = planned(&model, &cramped, |_| ());
    assert_eq!((plan.models[0].options.host_layers, plan.devices[2].id.as_str()), (6, "cpu"), "{plan}");
    assert!(plan.warnings[0].contains("CPU"), "{:?}", plan.warnings);
}

#[test]
fn a_cache_that_goes_by_whole_heads_does_not_cost_a_type() {
    // Half of this cache is more than the smaller card's share of it.
    let (model, rig) = (
        workload(Header { dtype: DType::Q8_0, ..MEDIUM }, 32_768),
        rig(&[card(2000, 427.0), card(1480, 345.0)]),
    );
    let uniform = planned(&model, &rig, |options| {
        (options.mode, options.quant) = (Some(SplitMode::Tensor), Some(DType::Q5_K))
    });
    assert_eq!(uniform.models[0].options.host_layers, 0, "{uniform}");
    let free = planned(&model, &rig, |options| options.mode = Some(SplitMode::Tensor));
    assert!(free.weight_error <= 1.05 * uniform.weight_error, "{free}");
}

#[test]
fn a_model_that_cannot_fit_is_refused_with_each_shortfall() {
    let error =
        plan(&[workload(MEDIUM, 1024)], &rig(&[card(40, 427.0), card(30, 345.0)]), &PlanOptions::default());
    let Err(Error::DoesNotFit { shortfalls, reason, .. }) = error else { panic!("{error:?}") };
    assert!(shortfalls.iter().map(|(_, bytes)| bytes).sum::<u64>() > 140 * MIB, "{reason}");
    assert!(shortfalls.iter().all(|(id, _)| reason.contains(id)), "{reason}");
    assert!(reason.contains("--devices cpu"), "{reason}");
}

#[test]
fn a_target_costs_as_little_quality_as_it_can_or_is_a_no_go() {
    let (model, rig) = (workload(Header { dtype: DType::Q8_0, ..MEDIUM }, 1024), reference_rig());
    let uniform = |dtype| planned(&model, &rig, |options| options.quant = Some(dtype));
    let aiming_at = |target| planned(&model, &rig, |options| options.target_tps = Some(target));
    let [q8, q6, q5, q3] = [DType::Q8_0, DType::Q6_K, DType::Q5_K, DType::Q3_K].map(uniform);

    assert_eq!(aiming_at(0.99 * q8.prediction.decode_tps).models[0].reason, TypeReason::Declared);
    let target = 1.03 * q6.prediction.decode_tps;
    let between = aiming_at(target);
    assert!(between.reaches_target && between.prediction.decode_tps >= target, "{between}");
    assert!(q6.weight_error < between.weight_error && between.weight_error < q5.weight_error, "{between}");

    let no_go = aiming_at(1e4);
    assert!(!no_go.reaches_target);
    assert!((no_go.prediction.decode_tps / q3.prediction.decode_tps - 1.0).abs() < 0.01, "{no_go}");
}

#[test]
fn what_is_pinned_stays_pinned() {
    let (model, roomy) = (workload(MEDIUM, 1024), reference_rig());
    for mode in [SplitMode::Layer, SplitMode::Row, SplitMode::Tensor] {
        let plan = planned(&model, &roomy, |options| options.mode = Some(mode));
        assert!(plan.mode == mode && (0.5..0.63).contains(&plan.devices[0].share), "{plan}");
    }
    let plan = planned(&model, &roomy, |options| options.shares = vec![1.0, 3.0]);
    assert!((plan.devices[0].share - 0.25).abs() < 0.01, "{plan}");
    let plan = planned(&model, &roomy, |options| options.shares = vec![0.0, 1.0]);
    assert_eq!((plan.mode, plan.devices[0].weight_bytes), (SplitMode::None, 0));
    let plan =
        planned(&model, &roomy, |options| (options.mode, options.main) = (Some(SplitMode::None), Some(1)));
    assert_eq!(plan.models[0].placement.loads()[1].device, DeviceId(1));
    assert_eq!(plan.devices[0].weight_bytes, 0);
    let plan = planned(&model, &roomy, |options| options.slice_types = vec![Some(DType::Q3_K), None]);
    assert_eq!([&plan.devices[0].types[..], &plan.devices[1].types], [[DType::Q3_K], [DType::Q5_K]]);

    // Too little memory changes what is open, and only that.
    let tight = rig(&[card(1200, 427.0), card(1000, 345.0)]);
    let plan = planned(&model, &tight, |options| options.shares = vec![1.0, 1.0]);
    assert!(
        (plan.devices[0].share - 0.5).abs() < 0.01 && plan.models[0].reason == TypeReason::Fitted,
        "{plan}"
    );
    let plan = planned(&model, &tight, |options| options.quant = Some(DType::Q5_K));
    assert!(plan.models[0].types() == [DType::Q5_K] && plan.models[0].options.host_layers > 0, "{plan}");
}

#[test]
fn a_reserve_and_a_second_listing_both_come_out_of_a_cards_memory() {
    let model = workload(MEDIUM, 1024);
    let plan = planned(&model, &reference_rig(), |options| options.reserve = vec![15_000 * MIB, 0]);
    assert!(
        plan.devices[0].total_bytes <= 712 * MIB && plan.models[0].reason == TypeReason::Declared,
        "{plan}"
    );

    let twice = Rig::parse(&rig_text(&[card(2200, 427.0)], USUAL_LINKS), "cuda:0,cuda:0").unwrap();
    let plan = planned(&model, &twice, |_| ());
    assert!(plan.mode == SplitMode::Tensor && plan.models[0].reason == TypeReason::Fitted, "{plan}");
    assert!(plan.devices[0].total_bytes + plan.devices[1].total_bytes <= 2300 * MIB, "{plan}");
}

#[test]
fn a_slow_link_earns_a_warning_about_prefill() {
    let model = workload(MEDIUM, 1024);
    for (link_gbs, is_slow) in [(0.7, true), (100.0, false)] {
        let text = rig_text(&[card(8000, 427.0), card(8000, 345.0)], [link_gbs, 15.0, 5.0]);
        let plan = planned(&model, &Rig::parse(&text, "auto").unwrap(), |_| ());
        assert_eq!(plan.mode, SplitMode::Tensor);
        assert_eq!(plan.warnings.iter().any(|warning| warning.contains("slows prefill")), is_slow, "{plan}");
    }
}

#[test]
fn many_cards_are_filled_too() {
    let cards = [(900, 900.0), (500, 350.0), (700, 450.0), (400, 300.0), (600, 500.0)]
        .map(|(mib, gbs)| card(mib, gbs));
    let plan = planned(&workload(Header { dtype: DType::Q8_0, ..MEDIUM }, 1024), &rig(&cards), |_| ());
    assert!(plan.models[0].types().iter().all(|dtype| dtype.bits_per_value() >= 5.5), "{plan}");
    assert_eq!(plan.models[0].options.host_layers, 0);
}

#[test]
fn shorter_batches_fit_in_the_scratch_of_the_planned_one() {
    let folder = scratch();
    let path = folder.path().join("header.gguf");
    Header { layers: 2, ..MEDIUM }.write(&path);
    let model = Model::open(path, Access::HeadersOnly).unwrap();
    let scratch_for = |batch| {
        let mut session = SessionOptions::new(Cache::new(8192));
        session.batch = batch;
        let workload = model.workload("the model", &session, Output::LastLogits).unwrap();
        let plan = planned(&workload, &reference_rig(), |options| {
            (options.mode, options.shares) = (Some(SplitMode::Tensor), vec![38.0, 27.0]);
        });
        [0, 1].map(|device| plan.devices[device].scratch_bytes)
    };
    let mut most = [0; 2];
    for batch in 1..=520 {
        for (most, own) in most.iter_mut().zip(scratch_for(batch)) {
            assert!(*most <= own, "a batch of {batch} plans {own} bytes, but a smaller one needs {most}");
            *most = own.max(*most);
        }
    }
}
