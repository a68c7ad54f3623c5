// Updates on disk: their format, durability and damage, compaction, and what is swept up.

#include <cerrno>
#include <fstream>
#include <numeric>

#include <absl/time/clock.h>

#include "server/weights/updater.h"
#include "tests/server/weights/update_fixture.h"

namespace gemvd {
namespace {

using enum absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::SizeIs;
namespace fs = std::filesystem;

void FlipBit(const std::string& path, size_t byte) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const auto flipped = static_cast<char>(file.seekg(byte).get() ^ 1);
  file.seekp(byte).put(flipped);
}

using UpdateFilesTest = UpdateFixture;

TEST_F(UpdateFilesTest, FirstUpdateOfFormat1ChangesTheFormatFirstAndCostsReplicasNoLoad) {
  table_ = Table::Random(400, 2);
  ASSERT_OK(table_.UploadTo(one_, {.id = "t", .replace = true}));
  ASSERT_OK(two_.Use("t"));
  ASSERT_EQ(FormatOf("t"), 1);
  one_.disk.On(DiskCall::kLink, ".update", [&] { return FormatOf("t") == 2 ? 0 : EIO; });
  Make({.remove = {3}});
  EXPECT_TRUE(table_.IsIn(two_.Use("t", version_)));
  EXPECT_EQ(two_.backend.loads(), 1);
}

TEST_F(UpdateFilesTest, UpdatesDoNotOutliveTheirWeightEvenIfTheSameContentReturns) {
  const Table original = table_;
  for (const bool by_delete : {false, true}) {
    Make(table_.Append(1, 2));
    one_.disk.Fail(DiskCall::kRemove, ".update", EIO);
    if (by_delete) {
      ASSERT_OK(one_.weights->Delete("t"));
    }
    ASSERT_OK(original.UploadTo(one_, {.id = "t", .replace = true}));
    table_ = original;
    EXPECT_TRUE(table_.IsIn(two_.Acquire("t").answer.get()));
  }
  EXPECT_THAT(UpdatePaths(), SizeIs(2));
  ASSERT_OK(two_.weights->Delete("t"));
  EXPECT_EQ(FilesIn("weights"), 0);
}

TEST_F(UpdateFilesTest, SweepTakesOnlyUpdatesThatAreOldAndUnreachable) {
  Make(table_.Append(1, 2));
  const std::string live = UpdatePaths().at(0);
  const std::string orphan = UpdatePath(live.substr(0, live.size() - 40), std::string(32, '0'));
  fs::copy_file(live, orphan);
  fs::last_write_time(orphan, fs::last_write_time(orphan) - std::chrono::hours(1000));
  const absl::Time copied = Disk().ChangeTime(orphan).value();
  ASSERT_OK_AND_ASSIGN(const auto store, Store::Open(store_, Disk()));
  EXPECT_OK(store->Sweep(copied + Store::kMinOrphanAge - absl::Nanoseconds(1)));
  EXPECT_THAT(UpdatePaths(), SizeIs(2));

  // A damaged weight may yet be mended.
  FlipBit(PathOf("t"), 20);
  EXPECT_OK(store->Sweep(absl::InfiniteFuture()));
  EXPECT_THAT(UpdatePaths(), SizeIs(2));
  FlipBit(PathOf("t"), 20);
  EXPECT_OK(store->Sweep(copied + Store::kMinOrphanAge));
  EXPECT_THAT(UpdatePaths(), ElementsAre(live));
}

TEST_F(UpdateFilesTest, UpdateIsDurableBeforeItsNameAndItsNameBeforeTheReply) {
  one_.disk.TakeCalls();
  Make(table_.Append(1, 2));
  std::vector<std::string> writes;
  for (const auto& [call, path] : one_.disk.TakeCalls()) {
    const std::string kind = fs::path(path).extension();
    if (call == DiskCall::kSync) writes.push_back("sync" + kind);
    if (call == DiskCall::kLink) writes.push_back("link" + kind);
  }
  EXPECT_THAT(writes, ElementsAre("sync.partial", "link.update", "sync"));
}

TEST_F(UpdateFilesTest, DiskCallsOfAnAppendDoNotGrowWithTheUpdatesBefore) {
  std::set<size_t> counts;
  for (int i = 0; i < 5; ++i) {
    one_.disk.TakeCalls();
    Make(table_.Append(1, i));
    if (i > 0) counts.insert(one_.disk.TakeCalls().size());
  }
  EXPECT_THAT(counts, SizeIs(1));
}

TEST_F(UpdateFilesTest, AnyDamagedByteOfAnUpdateIsDataLoss) {
  Change change = table_.Overwrite({3}, 2);
  change.remove = {4};
  Make(change);
  const std::string path = UpdatePaths().at(0);
  const size_t size = fs::file_size(path);
  const auto read = [&] {
    const auto store = Store::Open(store_, Disk()).value();
    const auto weight = store->Read("t");
    return weight.ok() ? (*weight)->OpenRows().status() : weight.status();
  };
  // Every byte of the header and of the short arrays, and a sample of the codes and scales.
  for (size_t byte = 0; byte < size; byte += byte < 200 || byte + 100 > size ? 1 : 97) {
    FlipBit(path, byte);
    ASSERT_THAT(read(), FailsWith(kDataLoss, path)) << "byte " << byte;
    FlipBit(path, byte);
  }
  EXPECT_OK(read());
  fs::resize_file(path, size - 1);
  EXPECT_THAT(read(), FailsWith(kDataLoss, "should have"));
}

TEST_F(UpdateFilesTest, DamageIsNeitherReadNorCompactedIntoAValidFile) {
  Make({.remove = {4}});
  Compact();
  const size_t size = fs::file_size(PathOf("t"));
  // In the codes, the bias and the list of removed rows.
  for (const size_t byte : {size / 2, size - 10, size - 1}) {
    FlipBit(PathOf("t"), byte);
    EXPECT_THAT(two_.Use("t"), FailsWith(kDataLoss, "checksum"));
    EXPECT_THAT(two_.weights->ReadRows({.id = "t", .count = 1}), FailsWith(kDataLoss, "checksum"));
    for (int i = 0; i < 8; ++i) Make(table_.Append(1, i));
    one_.weights->AwaitCompactions();
    ASSERT_EQ(fs::file_size(PathOf("t")), size);
    FlipBit(PathOf("t"), byte);
  }
  EXPECT_TRUE(table_.IsIn(two_.Use("t")));
}

TEST_F(UpdateFilesTest, CompactionKeepsTheVersionAndBoundsTheFiles) {
  Make({.remove = {1, 2}});
  for (uint32_t i = 0; i < 40; ++i) {
    Make(i % 2 == 0 ? table_.Overwrite({i}, i) : Change{.remove = {i + 100}});
    one_.weights->AwaitCompactions();
    uint64_t cost = 0;
    for (const std::string& path : UpdatePaths()) cost += LoadCostOf(fs::file_size(path));
    ASSERT_LE(cost, 2 * CompactionThreshold(fs::file_size(PathOf("t"))));
    ASSERT_EQ(two_.weights->Get("t")->version, version_);
    ASSERT_EQ(two_.weights->Get("t")->removed_rows, table_.removed.size());
  }
  EXPECT_TRUE(table_.IsIn(two_.Use("t", version_)));
  EXPECT_TRUE(table_.IsRead(two_, "t", 0, table_.m()));
  EXPECT_EQ(one_.backend.loads(), 1);
}

TEST_F(UpdateFilesTest, CompactionsNewFileIsDurableBeforeAnyUpdateGoes) {
  Compact();
  one_.disk.TakeCalls();
  Compact();
  int removals = 0;
  bool is_unsynced = false;
  for (const auto& [call, path] : one_.disk.TakeCalls()) {
    if (call == DiskCall::kRename) is_unsynced = true;
    if (call == DiskCall::kSync && path.ends_with("/weights")) is_unsynced = false;
    if (call != DiskCall::kRemove || !path.ends_with(".update")) continue;
    ++removals;
    EXPECT_FALSE(is_unsynced);
  }
  EXPECT_GT(removals, 0);
}

TEST_F(UpdateFilesTest, CompactionKeepsAnUpdateAndYieldsToAReplacementThatCameMeanwhile) {
  const auto compact_during = [&](const std::function<void()>& other_server) {
    Gate compaction;
    compaction.Block();
    const std::thread::id test_thread = std::this_thread::get_id();
    one_.disk.On(DiskCall::kCreate, ".partial", [&] {
      return std::this_thread::get_id() == test_thread || compaction.Pass().ok() ? 0 : EIO;
    });
    Make(table_.Append(200, 2));
    compaction.AwaitArrivals(1);
    other_server();
    compaction.Release();
    one_.weights->AwaitCompactions();
    one_.disk.Heal();
    EXPECT_TRUE(table_.IsIn(Replica(store_, ample_).Use("t")));
  };
  compact_during([&] { Make(table_.Overwrite({450}, 3), two_); });
  EXPECT_GT(fs::file_size(PathOf("t")), table_.bytes());
  compact_during([&] {
    table_ = Table::Random(5, 4);
    ASSERT_OK(table_.UploadTo(two_, {.id = "t", .replace = true}));
  });
}

TEST_F(UpdateFilesTest, LookThatACompactionOvertakesStartsAgain) {
  Make(table_.Append(1, 2));
  for (const int overtaken_open : {1, 2, 3}) {
    Replica reader(store_, ample_);
    int opens = 0;
    reader.disk.On(DiskCall::kOpen, ".update", [&] {
      if (++opens != overtaken_open) return 0;
      Compact();
      Compact();
      return 0;
    });
    const absl::StatusOr<WeightHandle> handle = reader.Use("t");
    EXPECT_TRUE(table_.IsIn(handle));
    Make(table_.Append(1, 3));
  }
}

TEST_F(UpdateFilesTest, RunningServerFollowsARestoreOfOlderFiles) {
  Make(table_.Append(1, 2));
  const Table backed_up = table_;
  const std::string kept = UpdatePaths().at(0);
  Make(table_.Append(1, 3));
  ASSERT_EQ(one_.weights->Get("t")->shape.m, 402);
  for (const std::string& path : UpdatePaths()) {
    if (path != kept) fs::remove(path);
  }
  table_ = backed_up;
  EXPECT_TRUE(table_.IsIn(one_.Acquire("t").answer.get()));
  Make(table_.Append(1, 4));
  EXPECT_TRUE(table_.IsIn(two_.Use("t", version_)));
}

// Neither restore touches the weight's own file, and the second keeps every name.
TEST_F(UpdateFilesTest, PollNoticesARestoreThatRemovesOrReplacesTheLastUpdate) {
  const Replica polling{store_, ample_, {.poll_interval = absl::Milliseconds(1)}};
  const auto follows = [&] { return Eventually([&] { return table_.IsIn(polling.Use("t")); }); };
  const Table original = table_;
  Make(table_.Append(1, 2));
  ASSERT_TRUE(follows());
  const Table backed_up = table_;
  const std::string update = UpdatePaths().at(0);
  const std::string backup = store_ + "/backup";

  fs::rename(update, backup);
  table_ = original;
  EXPECT_TRUE(follows());

  Make(table_.Append(1, 3));
  ASSERT_THAT(UpdatePaths(), testing::ElementsAre(update));
  ASSERT_TRUE(follows());
  fs::rename(backup, update);
  table_ = backed_up;
  EXPECT_TRUE(follows());
  EXPECT_TRUE(table_.IsIn(one_.Use("t", two_.weights->Get("t")->version)));
}

TEST_F(UpdateFilesTest, DeleteNeedsNoSpaceForTheLock) {
  one_.disk.Fail(DiskCall::kLock, "/lock", ENOSPC);
  EXPECT_THAT(one_.weights->Update(table_.Append(1, 2).For("t")),
              FailsWith(kResourceExhausted, "No space"));
  EXPECT_OK(one_.weights->Delete("t"));
}

// Never regenerate these files: they stand for the stores that users already have. The weight's
// file is a compacted one, and two updates follow it.
TEST_F(UpdateFilesTest, OpensTheSampleOfFormat2AndDerivesTheSameVersions) {
  const auto count_from = [](uint8_t first, size_t size) {
    std::vector<uint8_t> bytes(size);
    std::iota(bytes.begin(), bytes.end(), first);
    return bytes;
  };
  const Metadata metadata = {{"metric", "l2"}, {"note", "grüße"}};
  const std::vector<Change> changes = {
      {.remove = {2, 1}},
      {count_from(0x80, 16), count_from(0x30, 2), {7, 8}},
      {count_from(0xC0, 8), count_from(0x38, 1), {9}, /*rows=*/{1}, /*remove=*/{3}}};
  const std::vector<std::string> versions = {
      "8b5b4f743540d627194dd73cf338c2e0", "22df5e736cf902d1d1d3d394472fe02a",
      "82e3d338e5c86a25a3ff140025f49f57", "241dce3543d067d78ce4948a0b6142bc"};

  ASSERT_OK_AND_ASSIGN(const auto upload, one_.weights->BeginUpload({.id = "again",
                                                                     .shape = {.m = 3, .k = 16},
                                                                     .tensor_scales = {kTableScale},
                                                                     .has_bias = true,
                                                                     .metadata = metadata}));
  ASSERT_OK(upload->AppendCodes(count_from(0, 24)));
  ASSERT_OK(upload->AppendScales(count_from(0x20, 3)));
  ASSERT_OK(upload->AppendBias(BytesOf(std::vector<float>{4, 5, 6})));
  EXPECT_EQ(upload->Commit()->version, versions[0]);
  for (size_t i = 0; i < changes.size(); ++i) {
    EXPECT_EQ(one_.weights->Update(changes[i].For("again"))->version, versions[i + 1]);
  }

  fs::copy(GEMVD_SAMPLE_STORE_2, store_ + "/weights");
  for (const char* id : {"sample/format-2", "again"}) {
    ASSERT_OK_AND_ASSIGN(const WeightHandle handle, two_.Use(id, versions.back()));
    const auto& weight = static_cast<const FakeWeight&>(*handle->resident);
    EXPECT_THAT(weight.bias, ElementsAre(4, 9, kRemovedRowBias, kRemovedRowBias, 8));
    EXPECT_THAT(weight.scales, ElementsAre(0x20, 0x38, 0, 0, 0x31));
    std::vector<uint8_t> codes(40);
    CopyBytes(count_from(0, 8), &codes[0]);
    CopyBytes(count_from(0xC0, 8), &codes[8]);
    CopyBytes(count_from(0x88, 8), &codes[32]);
    EXPECT_EQ(weight.codes, codes);
    EXPECT_EQ(two_.weights->Get(id)->metadata, metadata);
    EXPECT_EQ(two_.weights->Get(id)->removed_rows, 2);
  }
}

}  // namespace
}  // namespace gemvd
