//! Image folders and transforms. `scripts/data_reference.py` writes the fixtures.

use super::DATA;
use crate::support::*;
use oxyfuse::{prelude::*, vision::*};
use std::{collections::BTreeSet, fs};

const IMAGES: &str = "tests/fixtures/images";

#[test]
fn the_transforms_are_torchvisions() {
    let x = &DATA["pixels"].to(Device::best());
    let results = [
        ("brightness", adjust_brightness(x, 1.4)),
        ("contrast", adjust_contrast(x, 0.6)),
        ("saturation", adjust_saturation(x, 1.7)),
        ("sharpness", adjust_sharpness(x, 1.9)),
        ("hue", adjust_hue(x, -0.3)),
        ("posterize", posterize(x, 3)),
        ("solarize", solarize(x, 0.4)),
        ("autocontrast", autocontrast(x)),
        ("equalize", equalize(x)),
        ("standardize", standardize(&x.select(0, 0), IMAGENET_MEAN, IMAGENET_STD)),
        ("resize", resize(x, (6, 23))),
        ("shorter_side", resize_shorter_side(x, 7)),
        ("center_crop", center_crop(x, (10, 23))),
    ];
    for (name, result) in results {
        println!("{name}");
        assert_same(&result, &DATA[name], 1e-5);
    }
}

#[test]
fn a_folder_gives_each_kind_of_image_as_pillow_does() {
    let (folder, all) = (ImageFolder::open(IMAGES).unwrap(), [0, 1, 2, 3, 4]);
    assert_eq!(folder.classes(), ["Cats", "dogs"]);
    for (name, sized) in [("resized", folder.clone().resize((6, 10))), ("centres", folder.clone().center_crop(6, 0.5))]
    {
        let (images, classes) = sized.batch(&all);
        assert_eq!(classes.to_vec(), [0.0, 0.0, 0.0, 1.0, 1.0]);
        // Decoders of JPEG may round differently.
        assert_same(&(images / 255), &(&DATA[name] / 255), 2.5 / 255.0);
    }
    let random = folder.clone().random_resized_crop(6);
    assert!(!random.batch(&all).0.equal(&random.batch(&all).0));
    assert!(
        random.try_batch(&all, Pass::Evaluation).unwrap().0.equal(&folder.clone().center_crop(6, 0.875).batch(&all).0)
    );
    assert!(folder.try_batch(&all, Pass::Training).unwrap_err().to_string().contains("turned.jpg: it is [32, 24]"));
}

#[test]
fn stray_files_are_passed_over_and_a_broken_image_is_named() {
    let root = tempfile::tempdir().unwrap();
    let (good, write) = (fs::read(format!("{IMAGES}/dogs/palette.png")).unwrap(), |name: &str, bytes: &[u8]| {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
    });
    for stray in [
        "cover.png",
        "a/.DS_Store",
        "a/._1.jpg",
        "a/notes.txt",
        ".ipynb_checkpoints/1.png",
        "__MACOSX/a/1.png",
        "empty/Thumbs.db",
    ] {
        write(stray, b"stray");
    }
    write("a/misnamed.jpg", &good);
    write("b/cut.png", &good[..good.len() / 2]);
    let folder = ImageFolder::open(root.path()).unwrap().resize(4);
    assert_eq!(
        (folder.classes(), folder.len(), folder.get(0).0.shape()),
        (&["a".to_owned(), "b".to_owned()][..], 2, &[3, 4, 4][..])
    );
    let model = Sequential::new().add(Flatten::new()).add(Linear::new(48, 2));
    let loader = DataLoader::new(folder, 1).map(|(x, y)| (to_float(&x), y));
    let error = Trainer::new(&model, &mut Sgd::new(model.parameters(), 0.1), cross_entropy).fit(&loader).unwrap_err();
    assert!(matches!(&error, Error::File { path, .. } if path.ends_with("b/cut.png")), "{error}");
}

#[test]
fn cifar_gives_the_fine_classes() {
    let folder = tempfile::tempdir().unwrap();
    assert!(Cifar::test(&folder).unwrap_err().to_string().contains("binary version"));
    fs::write(folder.path().join("test.bin"), [&[3, 77][..], &[1; 1024], &[2; 2048]].concat()).unwrap();
    let (image, class) = Cifar::test(&folder).unwrap().get(0);
    assert_eq!((image.slice((.., 31, 31)).to_vec(), class.item()), (vec![1.0, 2.0, 2.0], 77.0));
    for bytes in [3074, 0] {
        fs::write(folder.path().join("test_batch.bin"), vec![0; bytes]).unwrap();
        assert!(Cifar::test(&folder).unwrap_err().to_string().contains("cut short"));
    }
}

#[test]
fn each_image_of_a_batch_is_changed_in_a_way_of_its_own() {
    let one = to_float(&DATA["pixels"].select(0, 0));
    let x = one.to(Device::best()).expand((600, -1, -1, -1));
    let kinds = |y: &Tensor| {
        BTreeSet::from_iter(
            y.to_vec()
                .chunks(y.numel() / 600)
                .map(|image| Vec::from_iter(image.iter().map(|x| (x * 1e3).round() as i32))),
        )
    };
    let all = |each: &[Tensor]| kinds(&Tensor::stack(each, 0).repeat((600 / each.len(), 1, 1, 1)));
    assert_eq!(kinds(&random_horizontal_flip(&x)), all(&[one.clone(), one.flip(-1)]));
    let padded = pad(&one, [1; 4], PadMode::Constant(0.0));
    assert_eq!(
        kinds(&random_crop(&x, (18, 20), 1)),
        all(&Vec::from_iter((0..6).map(|at| padded.narrow(1, at / 3, 18).narrow(2, at % 3, 20))))
    );
    // The identity, nine changes with two signs, and four with none.
    let augmented = kinds(&RandAugment::new().num_ops(1).apply(&x));
    assert!(
        augmented.len() == 23 && augmented.is_superset(&all(&[one.clone(), autocontrast(&one).to(Device::Cpu)])),
        "{}",
        augmented.len()
    );
    assert!(kinds(&ColorJitter::new(0.4, 0.4, 0.4, 0.1).apply(&x)).len() > 590);
    let erased = random_erasing(&x, 0.5).eq(0).to_dtype(DType::F32).mean_dim((1, 2, 3));
    assert!((erased.gt(0).sum().item() - 300.0).abs() < 70.0 && erased.max().item() < 0.42);
}

#[test]
fn mixed_labels_are_the_shares_of_the_pixels() {
    let labels = vector(&[0i64, 1, 1]);
    let images = labels.to_dtype(DType::F32).reshape([3, 1, 1, 1]).expand([3, 1, 9, 12]);
    for mix in [mixup, cutmix, cutmix, cutmix] {
        let (mixed, shares) = mix(&images, &labels, 2, 1.0);
        assert_same(&mixed.mean_dim((1, 2, 3)), &shares.select(1, 1), 1e-6);
        assert_close(&shares.sum_dim(1), &[1.0; 3], 1e-6);
    }
}
