//! The trunk of a vision transformer: ViT (Dosovitskiy et al., 2021), DINOv2, or CLIP's.

use super::convolution;
use crate::{
    io::Config,
    models::{
        activation::{self, Activation},
        parts::{Init, Named, STD, module_of, named},
        transformer::{Names, Norm, Pass, Spec, Stack},
    },
    origin::{enter, require},
    prelude::*,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Variant {
    Vit,
    Dinov2,
    Clip,
}

pub(super) const VIT_DEFAULTS: &str = r#"{"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
    "intermediate_size": 3072, "hidden_act": "gelu", "layer_norm_eps": 1e-12, "image_size": 224, "patch_size": 16,
    "num_channels": 3, "pooler_act": "tanh"}"#;
pub(super) const DINOV2_DEFAULTS: &str = r#"{"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
    "mlp_ratio": 4, "hidden_act": "gelu", "layer_norm_eps": 1e-6, "image_size": 224, "patch_size": 14, "num_channels": 3}"#;
pub(super) const CLIP_DEFAULTS: &str = r#"{"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
    "intermediate_size": 3072, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "image_size": 224, "patch_size": 32,
    "num_channels": 3, "projection_dim": 512}"#;

const VIT: [Names; 2] = [
    Names::pre_norm(
        "layernorm_before",
        "attention",
        &["attention.query", "attention.key", "attention.value"],
        "output.dense",
    ),
    Names::pre_norm("layernorm_after", "", &["intermediate.dense"], "output.dense"),
];
const DINOV2: [Names; 2] = [
    Names { norm_before: Some("norm1"), gain: Some("layer_scale1.lambda1"), ..VIT[0] },
    Names { gain: Some("layer_scale2.lambda1"), ..Names::pre_norm("norm2", "mlp", &["fc1"], "fc2") },
];
const CLIP: [Names; 2] = [
    Names::pre_norm("layer_norm1", "self_attn", &["q_proj", "k_proj", "v_proj"], "out_proj"),
    Names::pre_norm("layer_norm2", "mlp", &["fc1"], "fc2"),
];

/// `transformers` 5 renames the layers of ViT and DINOv2 as it loads them, and `peft` goes by its names.
fn peft_name(variant: Variant, path: &str) -> Option<String> {
    let renamed = [
        ("encoder.layer.", if variant == Variant::Vit { "layers." } else { "encoder.layer." }),
        ("attention.query", "q_proj"),
        ("attention.key", "k_proj"),
        ("attention.value", "v_proj"),
        ("attention.output.dense", "attention.o_proj"),
        ("intermediate.dense", "mlp.fc1"),
        ("output.dense", "mlp.fc2"),
        ("weights_out", "down_proj"),
    ];
    // That one is two layers there.
    (!path.ends_with("weights_in"))
        .then(|| renamed.iter().fold(path.to_owned(), |path, (old, new)| path.replace(old, new)))
}

/// CLIP's text model has the same blocks as its vision model.
pub(super) fn spec(variant: Variant, file: &Config) -> Result<Spec> {
    let (width, heads) = (file.count(&["hidden_size"])?, file.count(&["num_attention_heads"])?);
    let chance = |key: &str| file.probability(key).map(Option::unwrap_or_default);
    let (names, hidden) = match variant {
        Variant::Dinov2 => (DINOV2, (width as f64 * file.need("mlp_ratio", Config::positive)?) as usize),
        _ => (if variant == Variant::Vit { VIT } else { CLIP }, file.count(&["intermediate_size"])?),
    };
    let mut spec = Spec::new(
        names,
        [width, heads, file.product("the hidden size", &[hidden])?],
        file.need("hidden_act", activation::read)?,
    );
    spec.eps = file.need("layer_norm_eps", Config::not_negative)?;
    spec.attention_dropout =
        chance(if variant == Variant::Clip { "attention_dropout" } else { "attention_probs_dropout_prob" })?;
    if variant != Variant::Clip {
        spec.head_size = file.size("head_dim")?.unwrap_or(spec.head_size);
        spec.biases[..3].fill(file.flag("qkv_bias")? != Some(false));
    }
    match variant {
        Variant::Vit => {
            spec.dropout = [chance("hidden_dropout_prob")?; 2];
            spec.peft_name = Some(|path| peft_name(Variant::Vit, path));
        }
        Variant::Dinov2 => {
            spec.drop_path = chance("drop_path_rate")?;
            spec.peft_name = Some(|path| peft_name(Variant::Dinov2, path));
        }
        Variant::Clip => {}
    }
    if variant == Variant::Dinov2 && file.flag("use_swiglu_ffn")? == Some(true) {
        let feed_forward = Names { inputs: &["weights_in"], output: "weights_out", ..DINOV2[1] };
        spec = Spec {
            feed_forward,
            hidden: (2 * hidden / 3).next_multiple_of(8),
            is_gated: true,
            activation: |x| x.silu(),
            ..spec
        };
    }
    spec.check(file)
}

#[derive(Debug)]
pub(super) struct VisionTransformer {
    variant: Variant,
    class_token: Named<Param>,
    /// Only pretraining uses it.
    mask_token: Option<Named<Param>>,
    patches: Named<Conv2d>,
    positions: Named<Param>,
    /// The patches down and across that the positions are for.
    grid: [usize; 2],
    /// CLIP's, before the blocks and on the class token.
    norms: Vec<Named<Norm>>,
    stack: Stack,
    pub pooler: Option<Named<Linear>>,
    pooler_activation: Activation,
    pub width: usize,
}

module_of!(VisionTransformer: class_token, mask_token, patches, positions, [norms], stack, pooler);

fn sides(file: &Config, key: &str) -> Result<[usize; 2]> {
    match file.need(key, Config::sizes)?[..] {
        [side] => Ok([side; 2]),
        [height, width] => Ok([height, width]),
        _ => Err(file.error(format_args!("{key} must be one size or two"))),
    }
}

impl VisionTransformer {
    pub fn new(variant: Variant, file: &Config, has_pooler: bool, init: Init) -> Result<VisionTransformer> {
        let (spec, is_clip, channels) =
            (spec(variant, file)?, variant == Variant::Clip, file.count(&["num_channels"])?);
        let (width, image, patch) = (spec.width, sides(file, "image_size")?, sides(file, "patch_size")?);
        file.product("a patch", &[channels, patch[0], patch[1]])?;
        let grid = [0, 1].map(|axis| image[axis] / patch[axis]);
        let tokens = file.product("the number of patches", &grid)? + 1;
        if tokens == 1 {
            return Err(file.error("patch_size is more than image_size"));
        }
        let layers = (0..file.count(&["num_hidden_layers"])?).map(|_| spec);
        let mut stack = Stack::new(if is_clip { "encoder.layers" } else { "encoder.layer" }, layers, init);
        if !is_clip {
            stack.norm = Some(Norm::new("layernorm", width, &spec));
            stack.dropout[0] = file.probability("hidden_dropout_prob")?.unwrap_or(0.0);
        }
        let patches = convolution([channels, width], patch, 1, init).stride(patch).bias(!is_clip);
        let (class_token, patches, positions) = match is_clip {
            true => (
                named("embeddings.class_embedding", init.normal([width], STD)),
                named("embeddings.patch_embedding", patches),
                named("embeddings.position_embedding.weight", init.normal([tokens, width], STD)),
            ),
            false => (
                named("embeddings.cls_token", init.normal([1, 1, width], STD)),
                named("embeddings.patch_embeddings.projection", patches),
                named("embeddings.position_embeddings", init.normal([1, tokens, width], STD)),
            ),
        };
        let has_mask_token = variant == Variant::Dinov2 && file.flag("use_mask_token")? != Some(false);
        let pooled = file.size("pooler_output_size")?.unwrap_or(width);
        Ok(VisionTransformer {
            variant,
            class_token,
            mask_token: has_mask_token.then(|| named("embeddings.mask_token", init.normal([1, width], STD))),
            patches,
            positions,
            grid,
            norms: ["pre_layrnorm", "post_layernorm"]
                .into_iter()
                .filter(|_| is_clip)
                .map(|name| Norm::new(name, width, &spec))
                .collect(),
            stack,
            pooler: has_pooler.then(|| named("pooler.dense", init.linear(width, pooled, STD, true))),
            pooler_activation: activation::read(file, "pooler_act")?.unwrap_or(|x| x.tanh()),
            width,
        })
    }

    /// `[batch, 1 + patches, width]`. Images of another size get interpolated positions.
    #[track_caller]
    pub fn run(&self, images: &Tensor, pass: &mut Pass) -> Tensor {
        let op = enter("forward");
        require!(images.ndim() == 4, "the images are {:?}, not [batch, channels, height, width]", images.shape());
        drop(op);
        let patches = self.patches.forward(images);
        let (batch, grid) = (patches.size(0), [patches.size(2), patches.size(3)]);
        let class_token = self.class_token.tensor().reshape((1, 1, self.width)).expand([batch, 1, self.width]);
        let x = Tensor::cat(&[&class_token, &patches.flatten(2, 3).transpose(1, 2)], 1) + self.positions_for(grid);
        pass.tokens = [batch, x.size(1)];
        self.stack.run(self.norms.first().into_iter().fold(x, |x, norm| norm.forward(&x)), pass)
    }

    fn positions_for(&self, grid: [usize; 2]) -> Tensor {
        let all = self.positions.tensor().reshape((-1, self.width));
        if grid == self.grid {
            return all;
        }
        let plane = all.slice(1..).widened().t().reshape((1, self.width, self.grid[0], self.grid[1]));
        let plane = interpolate(&plane, InterpolateOptions::new().size(grid).mode(InterpolateMode::Bicubic));
        Tensor::cat(&[&all.slice(..1), &plane.reshape((self.width, -1)).t().to_dtype(all.dtype())], 0)
    }

    /// `[batch, features]`: what the family's classifier takes, or else its `pooler_output`.
    #[track_caller]
    pub fn features(&self, images: &Tensor, is_classified: bool) -> Tensor {
        let x = self.run(images, &mut Pass::default());
        let (class, mean) = (|| x.select(1, 0), || x.slice((.., 1..)).mean_dim(1));
        match (self.variant, is_classified) {
            (Variant::Dinov2, true) => Tensor::cat(&[&class(), &mean()], 1),
            (Variant::Clip, true) => mean(),
            (Variant::Clip, false) => self.norms[1].forward(&class()),
            _ => self.pooler.iter().fold(class(), |x, pooler| (self.pooler_activation)(&pooler.forward(&x))),
        }
    }

    pub fn classified_features(&self) -> usize {
        if self.variant == Variant::Dinov2 { 2 * self.width } else { self.width }
    }
}
