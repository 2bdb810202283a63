#include "tests/story.h"

namespace rpg {
namespace {

// Node a has three bundles of one CPU, and another tenant has the rest of it. A submitter that
// stays silent keeps every victim draining.
class Victims : public Story {
 protected:
  void SetUp() override {
    Begin({{'a', 7}}, {Cpus(1), Cpus(1), Cpus(1)});
    nodes_['a'].available["CPU"] = 3;
    Join('1');
    Ask(Configure{kGroup, "preemptible", "", 0, {0, true, 0, 600}});
    Obey();
  }

  // The tenant frees two CPUs, and the GCS has given one of them to a carrier that it has yet to
  // list. So a snapshot shows none free where there is one.
  void AddOneThatIsCountedTwice(const std::string& carrier) {
    nodes_['a'].available["CPU"] = 5;
    Look();
    ASSERT_TRUE(Has(Add({Cpus(1)}), "create " + carrier + " @a"));
    Done("create " + carrier);
    nodes_['a'].available["CPU"] = 4;
  }

  void List(const std::string& carrier) {
    nodes_['a'].available["CPU"] = 5;
    Seen(carrier, kPlaced, "a");
    Obey();
  }

  size_t Draining() const { return group().draining().size(); }
};

TEST_F(Victims, AreNotChosenOnASnapshotThatCountsACarrierTwice) {
  CreateRival({}, 1);
  Obey();
  AddOneThatIsCountedTwice("c3");
  Ask(AddBundles{kRival, "rival", "", 0, {Cpus(3)}});
  Look();
  Look();
  List("c3");
  EXPECT_EQ(Draining(), 2u) << Table();
}

TEST_F(Victims, NorAreTheyWhenThePlanIsMadeAgain) {
  nodes_['b'] = {NodeId('b'), {}, {{"CPU", 3}}, {{"CPU", 3}}};
  Look();
  Add({Cpus(3)});
  Obey();
  CreateRival({Cpus(3)}, 1);
  Obey();
  ASSERT_EQ(Table(), "0:READY@a 1:READY@a 2:READY@a 3:DRAINING@b 4:PENDING");
  AddOneThatIsCountedTwice("c5");
  nodes_.erase('b');
  for (int i = 0; i < 4; ++i) Look();
  List("c5");
  EXPECT_EQ(Draining(), 2u) << Table();
}

}  // namespace
}  // namespace rpg
