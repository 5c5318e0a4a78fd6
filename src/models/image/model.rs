//! Any trunk of images, with or without a classifier.

use super::{
    clip,
    convnext::{self, ConvNext},
    residual::{self, Residual},
    resnet::{self, ResNetConfig},
    vit::{self, Variant, VisionTransformer},
};
use crate::{
    io::Config,
    models::{
        ModelConfig, PretrainedOptions,
        parts::{Init, Named, STD, beside, module_of, named},
        pretrained::{Family, Role, Weights, family_of, label_count, loadable, savable},
        transformer::Pass,
    },
    origin::{enter, require},
    prelude::*,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Transformer(Variant),
    ConvNext,
    ResNet,
    Timm,
}

const CLIP: Kind = Kind::Transformer(Variant::Clip);

const FAMILIES: &[Family<Kind>] = &[
    Family { model_type: "vit", class: "ViT", kind: Kind::Transformer(Variant::Vit), defaults: vit::VIT_DEFAULTS },
    Family {
        model_type: "dinov2",
        class: "Dinov2",
        kind: Kind::Transformer(Variant::Dinov2),
        defaults: vit::DINOV2_DEFAULTS,
    },
    Family { model_type: "clip", class: "CLIP", kind: CLIP, defaults: "{}" },
    Family { model_type: "clip_vision_model", class: "CLIP", kind: CLIP, defaults: vit::CLIP_DEFAULTS },
    Family { model_type: "convnext", class: "ConvNext", kind: Kind::ConvNext, defaults: convnext::DEFAULTS },
    Family { model_type: "resnet", class: "ResNet", kind: Kind::ResNet, defaults: residual::DEFAULTS },
    Family { model_type: "timm_wrapper", class: "TimmWrapper", kind: Kind::Timm, defaults: "{}" },
];

/// A model from `[batch, channels, height, width]` images to `[batch, classes]` logits, of the family that its
/// `config.json` names. One that has no classifier gives its [`features`](Self::features).
///
/// Its parameters have the names that its family stores them under.
///
/// ```no_run
/// use oxyfuse::{models::*, prelude::*};
/// # let image = Tensor::zeros([3, 480, 640]).to_dtype(DType::U8);
///
/// let folder = "models/vit-base-patch16-224";
/// let (model, processor) = (AutoImageModel::from_pretrained(folder)?, ImageProcessor::from_pretrained(folder)?);
/// let logits = no_grad(|| model.forward(&processor.apply(&image).unsqueeze(0)));
/// println!("{}", model.config().labels()[logits.argmax().item() as usize]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct AutoImageModel {
    trunk: Named<Trunk>,
    /// CLIP's, into the space that it shares with texts.
    projection: Option<Named<Linear>>,
    classifier: Option<Named<Linear>>,
    family: &'static Family<Kind>,
    /// The first parameter, which shows the model's dtype.
    first: Option<Param>,
    config: ModelConfig,
}

#[derive(Debug)]
enum Trunk {
    Transformer(Box<VisionTransformer>),
    ConvNext(Box<ConvNext>),
    Residual(Box<Residual>),
}

impl Module for Trunk {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        match self {
            Trunk::Transformer(trunk) => trunk.visit(visitor),
            Trunk::ConvNext(trunk) => trunk.visit(visitor),
            Trunk::Residual(trunk) => trunk.visit(visitor),
        }
    }
}

module_of!(AutoImageModel: trunk, projection, classifier);
loadable!(AutoImageModel);
savable!(AutoImageModel, |_, state| state);

impl Family<Kind> {
    fn prefix(&self, is_classified: bool) -> &'static str {
        match self.kind {
            CLIP => "vision_model",
            Kind::Timm => "",
            _ if is_classified => self.model_type,
            _ => "",
        }
    }

    fn role(&self, trunk: &str, stored: &str) -> Role {
        if self.kind == Kind::Timm {
            return resnet::role(stored);
        }
        let name = stored.strip_prefix(self.prefix(true)).and_then(|rest| rest.strip_prefix('.')).unwrap_or(stored);
        let own = if trunk.is_empty() { name.to_owned() } else { format!("{trunk}.{name}") };
        match name.split('.').collect::<Vec<_>>()[..] {
            ["embeddings", "position_ids"] => Role::Unused,
            ["embeddings", "mask_token"] | ["pooler", ..] => Role::Optional(own),
            ["embeddings" | "embedder" | "encoder" | "layernorm" | "pre_layrnorm" | "post_layernorm", ..] => {
                Role::Plain(own)
            }
            _ => Role::Optional(name.to_owned()),
        }
    }

    fn classifier(&self, trunk: &Trunk, classes: usize, init: Init) -> Named<Linear> {
        let features = match trunk {
            Trunk::Transformer(trunk) => trunk.classified_features(),
            Trunk::ConvNext(trunk) => trunk.width,
            Trunk::Residual(trunk) => trunk.width,
        };
        let name = match self.kind {
            Kind::Timm => "fc",
            Kind::ResNet => "classifier.1",
            _ => "classifier",
        };
        named(name, init.linear(features, classes, STD, true))
    }
}

impl AutoImageModel {
    fn open(given: &Config, options: PretrainedOptions) -> Result<AutoImageModel> {
        let init = options.blank();
        // `timm`'s files name no type.
        let is_timm = given.keys().any(|key| key == "architecture");
        let (family, file) = family_of(
            &if is_timm { given.with_defaults(r#"{"model_type": "timm_wrapper"}"#) } else { given.clone() },
            FAMILIES,
        )?;
        let own = if family.model_type == "clip" { clip::tower(&file, "vision")? } else { file.clone() };
        let timm = (family.kind == Kind::Timm).then(|| ResNetConfig::read(&file)).transpose()?;
        let (residual, classes) = match timm {
            Some(timm) => (Some(timm.design()), timm.classes),
            None => {
                ((family.kind == Kind::ResNet).then(|| residual::Design::read(&file)).transpose()?, label_count(&file)?)
            }
        };
        let is_classified = classes > 0 && (timm.is_some() || file.architecture()?.ends_with("ForImageClassification"));
        let blocks = match (&residual, family.kind) {
            (Some(design), _) => design.blocks(),
            (_, Kind::ConvNext) => convnext::blocks(&file)?,
            _ => own.count(&["num_hidden_layers"])?,
        };
        let name = family.prefix(is_classified);
        let weights = Weights::open(&file, blocks, |stored| family.role(name, stored))?;
        let trunk = match (residual, family.kind) {
            (Some(design), _) => Trunk::Residual(Box::new(Residual::new(&design, init))),
            (_, Kind::Transformer(variant)) => Trunk::Transformer(Box::new(VisionTransformer::new(
                variant,
                &own,
                weights.has("pooler.dense.weight"),
                init,
            )?)),
            _ => Trunk::ConvNext(Box::new(ConvNext::new(&file, init)?)),
        };
        let mut config = ModelConfig::read(given)?;
        let projection = match &trunk {
            Trunk::Transformer(trunk) if !is_classified && weights.has("visual_projection.weight") => Some(named(
                "visual_projection",
                init.linear(trunk.width, file.size("projection_dim")?.unwrap_or(512), STD, false),
            )),
            _ => None,
        };
        if family.model_type == "clip" && !is_classified {
            // What is saved is the vision tower alone.
            config.json = own.to_value();
            config.set("model_type", "clip_vision_model");
            config.set("projection_dim", file.size("projection_dim")?.unwrap_or(512));
        }
        let classifier = is_classified.then(|| family.classifier(&trunk, classes, init));
        let first = trunk.parameters().into_iter().next();
        let mut model = weights.load(
            AutoImageModel { trunk: named(name, trunk), projection, classifier, family, first, config },
            options,
        )?;
        model.config.read_labels(if is_classified { classes } else { 0 });
        model.name_architecture();
        Ok(model)
    }

    fn name_architecture(&mut self) {
        let task = match (self.family.kind, &self.classifier, &self.projection) {
            (Kind::Timm, ..) => return,
            (_, Some(_), _) => "ForImageClassification",
            (CLIP, _, Some(_)) => "VisionModelWithProjection",
            (CLIP, ..) => "VisionModel",
            _ => "Model",
        };
        self.config.set_architecture(self.family.class, task);
    }

    /// With a new classifier of random weights, for these classes.
    ///
    /// # Panics
    /// If there is none.
    #[must_use]
    #[track_caller]
    pub fn with_head(mut self, labels: &[impl AsRef<str>]) -> AutoImageModel {
        let _op = enter("with_head");
        require!(!labels.is_empty(), "there must be at least one label");
        self.classifier = Some(beside(&self.trunk, self.family.classifier(&self.trunk, labels.len(), Init::RANDOM)));
        (self.trunk.name, self.projection) = (self.family.prefix(true).to_owned(), None);
        if let Trunk::Transformer(trunk) = &mut self.trunk.module {
            trunk.pooler = None;
        }
        if self.config.json["model_type"] == "clip_vision_model" {
            self.config.json = serde_json::json!({"model_type": "clip", "vision_config": self.config.json});
        }
        self.config.set_labels(labels);
        if self.family.kind == Kind::Timm {
            resnet::set_classes(&mut self.config);
        }
        self.name_architecture();
        self
    }

    /// `[batch, features]`: the classifier's input or, without one, the family's pooled output.
    #[track_caller]
    pub fn features(&self, images: &Tensor) -> Tensor {
        let images = self.in_own_dtype(images);
        let features = match &*self.trunk {
            Trunk::Transformer(trunk) => trunk.features(&images, self.classifier.is_some()),
            Trunk::ConvNext(trunk) => trunk.features(&images),
            Trunk::Residual(trunk) => trunk.features(&images),
        };
        self.projection.iter().fold(features, |x, projection| projection.forward(&x))
    }

    /// The input of each block of a transformer, as `[batch, 1 + patches, width]`, or of each stage of another network, as
    /// `[batch, channels, height, width]`; and then the last output.
    #[track_caller]
    pub fn hidden_states(&self, images: &Tensor) -> Vec<Tensor> {
        let images = self.in_own_dtype(images);
        match &*self.trunk {
            Trunk::Transformer(trunk) => Pass::hidden_states(|pass| trunk.run(&images, pass)),
            Trunk::ConvNext(trunk) => trunk.states(&images),
            Trunk::Residual(trunk) => trunk.states(&images),
        }
    }

    #[track_caller]
    fn in_own_dtype(&self, images: &Tensor) -> Tensor {
        let _op = enter("forward");
        require!(
            images.dtype().is_float(),
            "the images are {}. Give them to the model's `ImageProcessor` first",
            images.dtype()
        );
        self.first.iter().fold(images.clone(), |images, first| images.to_dtype(first.tensor().dtype()))
    }
}

impl Forward for AutoImageModel {
    fn forward(&self, images: &Tensor) -> Tensor {
        self.classifier.iter().fold(self.features(images), |x, classifier| classifier.forward(&x))
    }
}
